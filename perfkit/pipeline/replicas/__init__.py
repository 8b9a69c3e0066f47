"""Several copies of a pipeline, which learn together what DDP does."""
