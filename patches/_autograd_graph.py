"""Walk the graph that autograd has recorded."""

from typing import Any


def ancestors(node: Any) -> set[Any]:
    """The node, and all that a backward reaches from it."""
    found, unvisited = {node}, [node]
    while unvisited:
        earlier = {each for each, _ in unvisited.pop().next_functions if each is not None} - found
        found |= earlier
        unvisited += earlier
    return found
