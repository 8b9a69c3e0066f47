"""The work of `perfkit place`, `simulate` and `replay`."""
