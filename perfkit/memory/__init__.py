"""`ActivationCheckpointing`: holds each step to a memory budget."""
