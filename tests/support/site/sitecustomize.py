"""Runs as each Python that a test starts begins. It spares two seconds of garbage collection."""

import atexit
import gc

gc.set_threshold(100_000)  # Importing torch or MLflow makes millions of objects and no garbage.
atexit.register(gc.freeze)  # Or Python would search them all again as it exits.
