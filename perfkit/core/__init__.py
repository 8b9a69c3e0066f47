"""Small tools on tensors, devices and Python state, which every feature may use."""
