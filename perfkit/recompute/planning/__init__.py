"""Chooses which of a step's values to keep and which to recompute."""
