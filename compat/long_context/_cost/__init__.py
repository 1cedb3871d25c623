"""The memory of a partitioned graph, by a model of what Inductor makes of it."""
