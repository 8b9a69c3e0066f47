"""Exprimo's nets and optimizers, for its users. No other feature needs them."""
