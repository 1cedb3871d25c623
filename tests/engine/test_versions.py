import itertools

from packaging.specifiers import SpecifierSet
from packaging.version import Version

import compat


def test_ranges_mean_what_they_mean_to_packaging():
    clauses = [f"{operator}2.10" for operator in (">=", "<", "<=", ">", "==", "!=", "~=")]
    clauses += ["==2.10.*", "!=2.10.*", ">=2.10.1", "<3"]
    ranges = ["", *clauses, *(f">=2.9,{clause}" for clause in clauses)]
    versions = ["2", "2.8.0", "2.9.1+cu128", "2.10", "2.10.1", "2.10.0a0+git1", "2.11.0.dev20260101", "3.0.0"]
    for specifier, version in itertools.product(ranges, versions):
        expected = Version(version).base_version in SpecifierSet(specifier)
        assert compat.torch_matches(specifier, version) == expected, (specifier, version)
