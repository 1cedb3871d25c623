"""Faults of DDP, FSDP2 and pipelines."""
