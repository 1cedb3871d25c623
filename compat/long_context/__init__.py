"""What `min_cut` saves, where it chunks, and what that costs."""

from compat.long_context._projection import project
from compat.long_context.plan import Plan, plans

__all__ = ["Plan", "plans", "project"]
