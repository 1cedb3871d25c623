"""Knows how to patch, and knows no patch."""
