"""Make DeepSpeed start quickly and quietly on gloo ranks."""

import logging


def prepare_deepspeed() -> None:
    import deepspeed  # only inside a rank: it picks its accelerator on import

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On the CPU it would spend a minute building an all-reduce that only its inference engine uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
