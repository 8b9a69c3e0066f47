"""Where a step can be cut into stages, and what each split costs."""
