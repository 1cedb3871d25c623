"""The words of the index, shared by the code that writes it and the code that reads it.

A release is a mapping from each namespace (a module or a class) to its members, and a member is a string:

    ""                          it exists, and nothing more is known
    "m torch.nn"                a module, with the namespace of its members
    "c torch.nn.Module#"        a class, likewise. The `#` keeps it apart from a module of the same name
    "f torch.hub url,*,name="   a Python function, with its module and its parameters
    "o dim,keepdim,self"        a C function for an operator, with the argument names of all its overloads

A member whose name is in angle brackets says something of the namespace itself.
"""

Namespace = dict[str, str]
Release = dict[str, Namespace]

MODULE, CLASS, FUNCTION, OPERATOR = "m", "c", "f", "o"
# The namespace of all that `import` finds.
IMPORTABLE = "<importable>"
# The namespace may have any name: it makes them up, or it could not be read in full.
OPEN = "<open>"
# Assigning to a name that it lacks raises, as in torch's config modules.
FROZEN = "<frozen>"
# A class's bases and metaclasses, in the order of lookup.
BASES = "<bases>"
# What calling the class takes.
CALL = "<call>"
# In front of parameters that were read through a decorator, which may add or drop arguments.
DECORATED = "~"
# Stands for parameters that Python cannot see, such as a C function's.
UNKNOWN = "?"
# Stands for the parameters of a function that is kept only to raise that it was removed.
REMOVED = "!"
