"""Clocks, the memory meter and the tracer."""
