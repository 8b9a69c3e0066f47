"""A graph goes in, a plan comes out."""
