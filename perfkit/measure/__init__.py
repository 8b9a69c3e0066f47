"""Clocks, the memory meter, static memory and link probes."""
