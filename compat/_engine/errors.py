class PatchError(RuntimeError):
    """A patch is not in force, or does not hold, where the caller asked to be sure of it."""


class Mismatch(Exception):
    """An edit's target is not what the edit expects."""

    def __init__(self, expected: str, found: str) -> None:
        super().__init__(expected, found)

    def __str__(self) -> str:
        return "expected {}, found {}".format(*self.args)


class CannotProbe(Exception):
    """Raised by a probe that has nothing to run on, with the reason."""
