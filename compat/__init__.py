"""Versioned patches for torch's private parts."""
