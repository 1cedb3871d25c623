"""Faults of optimizers, schedulers and their checkpoints."""
