"""Chooses each layer's split."""
