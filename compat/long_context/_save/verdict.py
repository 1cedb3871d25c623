"""What we tell torch's partitioner about one node of the forward."""

import enum

# In a node's metadata, which follows it through the copies that the partitioner makes of the graph.
KEY = "compat_verdict"


class Verdict(enum.Enum):
    # The backward must not run it again. It gets this value, or smaller ones that are made from it.
    SAVE = enum.auto()
    RECOMPUTE = enum.auto()
    # An input that the caller may overwrite. The backward reads a copy.
    COPY = enum.auto()
