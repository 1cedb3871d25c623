"""Faults of DTensor and of the collectives beneath it."""
