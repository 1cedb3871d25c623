"""Runs at the start of each Python process under .ci/run, and saves it time."""

import gc
import os
import sys

# Importing torch and tracing a model make many objects and little garbage.
gc.set_threshold(20_000, 20, 20)


class VectorSwitch:
    """Makes torch 2.6 follow TORCHINDUCTOR_VEC_ISA_OK, as later releases do. It finds no module."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch._inductor.cpu_vec_isa" and (value := os.environ.get("TORCHINDUCTOR_VEC_ISA_OK")):
            from torch._inductor import config

            if config.cpp.vec_isa_ok is None:
                config.cpp.vec_isa_ok = value == "1"


sys.meta_path.insert(0, VectorSwitch())
