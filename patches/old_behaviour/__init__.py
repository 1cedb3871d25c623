"""What torch changed on purpose, kept as it was for `apply_all(written_for=...)`."""
