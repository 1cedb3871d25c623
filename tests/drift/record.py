"""Record what ordinary calls give on this torch: `record.py FOLDER [WRITTEN_FOR]`. Begin with the oldest."""

import contextlib
import logging
import os
import pickle
import sys
import warnings
from pathlib import Path

import behaviours
import defaults
import operators
import torch
import training

import compat


def plain(value):
    """Something that every release reads alike, and that needs no torch to compare."""
    if isinstance(value, torch.Tensor):
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        numbers = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        return [str(value.dtype), numbers.double().clone().numpy()]
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value if type(value) in (bool, int, float, str, type(None)) else str(value)


def main():
    folder, written_for = Path(sys.argv[1]), sys.argv[2:]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    if written_for:
        compat.apply_all(written_for=written_for[0])
    results = {}
    # Torch's test package changes some settings when it is imported, so the operators come last.
    for calls in (defaults.calls, training.calls, behaviours.calls, lambda: operators.calls(folder)):
        for name, call in calls():
            torch.manual_seed(0)
            with contextlib.suppress(Exception):  # a call that raises is no silent change
                results[name] = plain(call())
    minor = ".".join(torch.__version__.split(".")[:2])
    label = f"{minor}-kept" if written_for else minor
    (folder / f"{label}.pickle").write_bytes(pickle.dumps(results))
    print(f"torch {minor}: {len(results)} results")


if __name__ == "__main__":
    main()
