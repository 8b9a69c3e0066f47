"""Runs an unmodified model whose modules live on different devices."""
