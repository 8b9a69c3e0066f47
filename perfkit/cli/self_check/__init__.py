"""`perfkit check`: small trainings with each feature on this machine's devices, against plain training."""
