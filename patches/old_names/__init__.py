"""Names and arguments that torch removed or moved."""
