"""Facts about one graph: its sequence, the axes of the tokens, and the residual stream."""
