"""The parts of StepProfiler."""
