"""`PipelineStrategy`."""
