"""Brings each sample of a loader that divides itself by rank to one replica, once."""
