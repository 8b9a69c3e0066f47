"""Runs each layer of an unchanged model under its split."""
