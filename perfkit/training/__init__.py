"""The Lightning logger, callbacks and strategies."""
