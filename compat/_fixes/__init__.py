"""The algorithms behind the longer patches. Nothing here edits torch."""
