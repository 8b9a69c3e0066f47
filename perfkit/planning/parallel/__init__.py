"""Gives each layer its own split over the devices."""
