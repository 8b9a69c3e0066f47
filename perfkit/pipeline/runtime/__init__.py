"""Runs one rank's stages, and holds its share of the weights."""
