"""The work of `perfkit parallelize`."""
