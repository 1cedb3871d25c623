"""The blocks of a decoder: planned graphs, and the floor of checkpointing beneath them."""
