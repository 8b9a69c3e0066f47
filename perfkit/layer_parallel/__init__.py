"""`LayerParallelStrategy`: each layer split its own way over the ranks."""
