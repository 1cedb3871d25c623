"""Loops over chunks of tokens: their schedule, their programs, the rewrite and the run time."""
