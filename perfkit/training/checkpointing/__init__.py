"""What ActivationCheckpointing does at each step: trace, plan, apply, check and log."""
