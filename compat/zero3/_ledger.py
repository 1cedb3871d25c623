"""Counts gathered memory by watching the storages themselves, so it cannot miss a reference."""

from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef


@dataclass(frozen=True)
class Stats:
    """One rank's gathers. An id is a parameter's `ds_id`; "last" is the latest forward and its backward."""

    held_param_ids: tuple[int, ...]
    """Gathered by the eager fallback and still in memory."""
    last_gathered_param_ids: tuple[int, ...]
    """Gathered by the eager fallback."""
    last_released_param_ids: tuple[int, ...]
    """Gathered by the eager fallback and since freed."""
    total_gathers: int
    """Gathers by the eager fallback since `compile`."""
    peak_gathered_bytes: int
    """The most bytes of gathered weights and prefetch buffers alive at once, compiled or not."""


class Ledger:
    def __init__(self) -> None:
        self._bytes: dict[StorageWeakRef, int] = {}
        self._fallback_ids: dict[StorageWeakRef, int] = {}
        self._last_ids: set[int] = set()
        self._total_gathers = 0
        self._peak_bytes = 0

    def note_allocation(self, tensor: torch.Tensor) -> None:
        self._bytes = {ref: size for ref, size in self._bytes.items() if not ref.expired()}
        storage = tensor.untyped_storage()
        self._bytes[StorageWeakRef(storage)] = storage.nbytes()
        self._peak_bytes = max(self._peak_bytes, sum(self._bytes.values()))

    def note_fallback(self, tensor: torch.Tensor, param_id: int) -> None:
        self._fallback_ids = {ref: held for ref, held in self._fallback_ids.items() if not ref.expired()}
        self._fallback_ids[StorageWeakRef(tensor.untyped_storage())] = param_id
        self._last_ids.add(param_id)
        self._total_gathers += 1

    def note_forward(self) -> None:
        self._last_ids = set()

    def stats(self) -> Stats:
        held = {param_id for ref, param_id in self._fallback_ids.items() if not ref.expired()}
        return Stats(
            held_param_ids=tuple(sorted(held)),
            last_gathered_param_ids=tuple(sorted(self._last_ids)),
            last_released_param_ids=tuple(sorted(self._last_ids - held)),
            total_gathers=self._total_gathers,
            peak_gathered_bytes=self._peak_bytes,
        )
