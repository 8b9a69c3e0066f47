"""Runs each layer of an unchanged model under its own split over the ranks."""
