"""`StepProfiler`: the time and memory of each training step."""
