"""Add nodes to a traced graph."""

from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg


def call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """At the graph's insertion point, with the fake value that later passes read."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda source: source.meta["val"])
    mode: Any = detect_fake_mode([source.meta["val"] for source in graph.find_nodes(op="placeholder")])
    with mode, enable_python_dispatcher():
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node
