"""The event simulator that scores placements and pipeline splits."""
