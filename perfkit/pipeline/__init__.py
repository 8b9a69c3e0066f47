"""`PipelineStrategy`: an unchanged training step, in stages over the ranks."""
