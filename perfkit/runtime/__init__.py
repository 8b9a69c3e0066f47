"""Applies plans to real training."""
