"""The LM head: its loss without the full logits, and those logits on demand."""
