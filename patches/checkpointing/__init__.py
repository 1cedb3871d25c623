"""Faults of activation checkpoints."""
