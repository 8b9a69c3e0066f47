"""The ways to save memory besides recompute. `mix.py` names them, and `obstacles.py` says when each cannot act."""
