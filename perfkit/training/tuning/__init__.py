"""What `PlacementTuner` does: `course` decides, a ground moves the model, and `session` times it."""
