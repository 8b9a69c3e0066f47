"""Strategies decide when; the folders before them decide what."""
