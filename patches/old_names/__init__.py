"""Names and arguments that torch removed or moved.

Search this page for the name in your error, such as "cannot import name 'x' from 'm'",
"module 'm' has no attribute 'x'", "No module named 'm'" or "got an unexpected keyword argument 'x'". Call
`apply_all()` before you import the code that needs it, or start the program with `python -m compat run`.
[`python -m compat check`](check.md) finds the uses in your source.

The first use of each restored argument logs one warning to the `compat` logger. A misspelt argument still
raises, and `inspect.signature` still shows torch's own parameters.
"""
