"""Why a graph did not get all that it could have."""

import enum
from typing import NamedTuple


class Concern(enum.Enum):
    """Whose expectation it disappoints."""

    # Who asked for chunks or for recomputed attention.
    PLAN = enum.auto()
    # Who set `peak_memory`.
    LIMIT = enum.auto()
    EVERYONE = enum.auto()


class Fallback(NamedTuple):
    reason: str
    concern: Concern = Concern.PLAN
