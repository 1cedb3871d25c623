"""The names and signatures of every tested release, in one file. `python -m compat._check.index` adds one."""

import json
import lzma
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from compat._check import entries
from compat._check.entries import Release
from compat._engine import versions

FILE = Path(__file__).with_name("index.json.xz")


@dataclass
class Index:
    releases: list[str] = field(default_factory=list)
    # Namespace -> member -> entry -> one bit for each of `releases` that has it.
    namespaces: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path = FILE) -> "Index":
        return cls(**json.loads(lzma.decompress(path.read_bytes())))

    def save(self, path: Path) -> None:
        path.write_bytes(
            lzma.compress(json.dumps(vars(self), separators=(",", ":"), sort_keys=True).encode())
        )

    def member(self, release: str, namespace: str, name: str) -> str | None:
        bit = 1 << self.releases.index(release)
        for entry, bits in self.namespaces.get(namespace, {}).get(name, {}).items():
            if bits & bit:
                return entry
        return None

    def holders(self, release: str, name: str) -> Iterator[tuple[str, str]]:
        """Each module that has a member of this name, with the member."""
        for namespace, members in self.namespaces.items():
            is_module = name in members and self.member(release, entries.IMPORTABLE, namespace)
            if is_module and (entry := self.member(release, namespace, name)) is not None:
                yield namespace, entry

    def add(self, version: str, release: Release) -> None:
        """Replaces what the index had for that minor release."""
        minors = [versions.minor_of(known) for known in self.releases]
        position = [*minors, versions.minor_of(version)].index(versions.minor_of(version))
        self.releases[position : position + 1] = [version]
        bit = 1 << position
        others = [
            (namespace, name, entry, bits & ~bit)
            for namespace, members in self.namespaces.items()
            for name, variants in members.items()
            for entry, bits in variants.items()
            if bits & ~bit
        ]
        added = [(space, name, entry, bit) for space in release for name, entry in release[space].items()]
        self.namespaces = {}
        for namespace, name, entry, bits in others + added:
            variants = self.namespaces.setdefault(namespace, {}).setdefault(name, {})
            variants[entry] = variants.get(entry, 0) | bits


if __name__ == "__main__":
    from compat._check.extract import read_installed_torch

    target, installed = Path(sys.argv[1]), read_installed_torch()
    index = Index.load(target) if target.exists() else Index()
    index.add(str(versions.release_of(versions.installed_torch())), installed)
    index.save(target)
