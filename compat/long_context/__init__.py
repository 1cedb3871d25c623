"""What `min_cut` saves, where it chunks, and what that costs."""

from compat.long_context.plan import Plan, plans
from compat.long_context.projection import project

__all__ = ["Plan", "plans", "project"]
