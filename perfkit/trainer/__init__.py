"""What every feature needs of Lightning: step hooks, dry runs, protocols and logging."""
