"""The model and the data that `perfkit demo` trains."""

EXPERIMENT = "perfkit-demo"
