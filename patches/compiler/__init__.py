"""Faults of Dynamo, AOTAutograd, Inductor and autocast."""
