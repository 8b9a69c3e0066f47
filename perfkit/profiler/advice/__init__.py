"""Advice that can be followed: each piece checks the settings, gives a line to add, and predicts its gain."""
