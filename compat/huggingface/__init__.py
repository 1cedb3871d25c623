"""Train a Hugging Face model on long sequences in less memory: `compat.huggingface.compile(model)`."""

from compat.huggingface._handle import Handle, compile

__all__ = ["Handle", "compile"]
