"""Train a Hugging Face model on long sequences in less memory: `compat.huggingface.compile(model)`."""

from compat.huggingface._handle import Handle, compile, map_logits
from compat.huggingface._report import Part, Report

__all__ = ["Handle", "Part", "Report", "compile", "map_logits"]
