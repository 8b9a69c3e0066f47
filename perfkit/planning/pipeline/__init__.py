"""Where a step can be cut into pipeline stages, and what each split costs."""
