"""Our version, the torch releases that we test, and the test that selects patches."""

import functools
import operator
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

__version__ = "0.3.0"

# The matrix. The nox sessions, the workflows and the support table all come from it.
TESTED_RELEASES = (
    "2.6.0",
    "2.7.1",
    "2.8.0",
    "2.9.1",
    "2.10.0",
    "2.11.0",
    "2.12.1",
    "2.13.0",
    "2.14.1",
    "2.15.0",
    "2.16.0",
)

# Importing `packaging` would be a large part of our start-up, so we read the usual forms ourselves.
_PLAIN_VERSION = re.compile(r"([0-9]+)\.([0-9]+)(?:\.[0-9]+)?(?:\+.*)?")
_PLAIN_CLAUSE = re.compile(r"(>=|<|==|!=)([0-9]+)\.([0-9]+)(\.\*)?")
# The clauses that the minor release decides, by operator and wildcard.
_BY_MINOR = {
    (">=", None): operator.ge,
    ("<", None): operator.lt,
    ("==", ".*"): operator.eq,
    ("!=", ".*"): operator.ne,
}


def installed_torch() -> str:
    import torch  # not at the top: the noxfile reads this module where there is no torch

    return str(torch.__version__)


@functools.cache
def release_of(version: str) -> "Version":
    """Drop the nightly, rc and local parts, which would match neither `>=X` nor `<X`."""
    from packaging.version import InvalidVersion, Version

    try:
        return Version(Version(version.partition("+")[0]).base_version)
    except InvalidVersion:
        raise ValueError(f"{version!r} is not a torch version such as 2.14 or 2.9.1") from None


def minor_of(version: str) -> tuple[int, int]:
    if plain := _PLAIN_VERSION.fullmatch(version):
        return int(plain[1]), int(plain[2])
    release = release_of(version)
    return release.major, release.minor


def torch_matches(specifier: str, version: str | None = None) -> bool:
    """Whether the installed torch, or `version`, is in a PEP 440 range. Builds count as their release."""
    return _matches(specifier, installed_torch() if version is None else version)


@functools.cache  # `apply_all` asks for each edit, and most share a few ranges
def _matches(specifier: str, version: str) -> bool:
    clauses = specifier.split(",") if specifier else []
    plain = [c for c in map(_PLAIN_CLAUSE.fullmatch, clauses) if c and (c[1], c[4]) in _BY_MINOR]
    if len(plain) == len(clauses):
        minor = minor_of(version)
        return all(_BY_MINOR[c[1], c[4]](minor, (int(c[2]), int(c[3]))) for c in plain)
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        wanted = SpecifierSet(specifier)
    except InvalidSpecifier:
        raise ValueError(f"{specifier!r} is not a version range such as '>=2.9,<2.12'") from None
    return release_of(version) in wanted


def is_supported(version: str) -> bool:
    return minor_of(version) >= minor_of(TESTED_RELEASES[0])


def is_tested(version: str) -> bool:
    return minor_of(version) in map(minor_of, TESTED_RELEASES)


def caveat(version: str) -> str:
    """What a user must know about running on this torch; empty for a tested release."""
    if not is_supported(version):
        return f"torch {version} is not supported: the oldest supported release is {TESTED_RELEASES[0]}"
    if not is_tested(version):
        return (
            f"torch {version} is untested: the newest tested release is {TESTED_RELEASES[-1]}. "
            "Patches apply if their checks pass; `python -m compat doctor` shows whether they hold"
        )
    return ""


def is_in_range(specifier: str, version: str) -> bool:
    return is_supported(version) and torch_matches(specifier, version)


def parse_written_for(release: object) -> str:
    """Its minor release, such as `2.6`."""
    if not isinstance(release, str):  # as a number, 2.10 would be 2.1
        raise ValueError(f'written_for takes a release as a string, such as "2.6", not {release!r}')
    if not is_supported(release):
        raise ValueError(
            f"written_for is {release}, but the oldest supported release is {TESTED_RELEASES[0]}"
        )
    return "{}.{}".format(*minor_of(release))
