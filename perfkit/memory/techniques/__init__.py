"""The ways to save memory besides recompute. `obstacles.py` says when each cannot act."""
