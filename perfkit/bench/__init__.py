"""`benchmark` and `perfkit bench`: the time and memory of single layers."""
