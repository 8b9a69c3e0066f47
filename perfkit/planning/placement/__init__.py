"""Searches for the device of each layer, against an event simulator."""
