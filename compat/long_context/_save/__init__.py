"""What is saved for the backward, and how that reaches torch's partitioner."""
