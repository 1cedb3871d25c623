"""Let a GPU script run on the simulated device of docs/gpu.md too."""

import ctypes

COUNTS_SYMBOL = "simulated_cuda_counts"


def is_simulated() -> bool:
    return hasattr(ctypes.CDLL(None), COUNTS_SYMBOL)


def launches() -> int:
    """Of kernels, matmuls and copies in this process so far, which are the first four counts."""
    return sum((ctypes.c_long * 4).in_dll(ctypes.CDLL(None), COUNTS_SYMBOL))


def configure() -> None:
    """Switch off what needs a device that computes. On any other device this does nothing."""
    if not is_simulated():
        return
    import torch._inductor.config

    torch._inductor.config.triton.autotune_pointwise = False  # every candidate would take the same time
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    show_values = torch.Tensor.__repr__

    def show(tensor: torch.Tensor, **options: object) -> str:
        # Formatting reads sizes back from the device, and allocates whatever it finds there.
        if tensor.is_cuda and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            return f"tensor(simulated, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
        return show_values(tensor, **options)

    torch.Tensor.__repr__ = show
