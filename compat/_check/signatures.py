"""Whether a call fits parameters, as the index writes them."""

from compat._check.entries import DECORATED
from compat._check.uses import Arguments


def split(parameters: str) -> list[str]:
    return [word for word in parameters.removeprefix(DECORATED).split(",") if word]


def count_positional(words: list[str]) -> int:
    return next((number for number, word in enumerate(words) if word.startswith("*")), len(words))


def with_optional(parameters: str, name: str, by_position: bool) -> str:
    words = split(parameters)
    limit = count_positional(words)
    if by_position:
        return ",".join([*words[:limit], f"{name}=", *words[limit:]])
    return ",".join([*words, *["*"] * (limit == len(words)), f"{name}="])


def misfit(words: list[str], call: Arguments) -> str:
    """What is wrong with the call, to follow the function's name; empty if nothing is."""
    limit = count_positional(words)
    named = [word for word in words if not word.startswith("*")]
    names = [word.removesuffix("=") for word in named]
    stars = {word.count("*") for word in words if word.startswith("*") and word != "*"}
    if 2 not in stars and (unknown := [keyword for keyword in call.keywords if keyword not in names]):
        return f"takes no argument {', '.join(unknown)}"
    if 1 not in stars and call.positional > limit:
        return "takes fewer positional arguments"
    filled = names[: min(call.positional, limit)]
    if 2 not in stars and (twice := [keyword for keyword in call.keywords if keyword in filled]):
        return f"gets {', '.join(twice)} both by position and by name"
    missing = [word for word in named if not word.endswith("=") and word not in (*filled, *call.keywords)]
    return f"needs the argument {', '.join(missing)}" if missing and call.are_all else ""
