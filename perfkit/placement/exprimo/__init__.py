"""Exprimo's nets, run configs and optimizers, for its users. No other feature needs them."""
