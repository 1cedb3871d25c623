"""What we know about ATen graphs: readers of nodes and sizes, and one table of op rules."""
