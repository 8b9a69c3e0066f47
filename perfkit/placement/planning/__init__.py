"""Searches for the device of each layer, against the simulator."""
