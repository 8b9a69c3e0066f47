"""`PlacementTuner`: times placements on real steps, and keeps the fastest."""
