"""`python -m compat check`: the index of torch's names, and the source checker."""
