"""`PlacementStrategy`: one model on several devices, in one process."""
