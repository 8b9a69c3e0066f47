"""Runs an unchanged training step in stages, one or more on each rank."""
