"""Runs as each Python that a test starts begins. It spares it imports, or their garbage collection."""

import atexit
import gc

import warm_start

gc.set_threshold(100_000)  # Importing torch or MLflow makes millions of objects and no garbage.
atexit.register(gc.freeze)  # Or Python would search them all again as it exits.
if (kind := warm_start.kind_for_this_process()) != warm_start.COLD:
    warm_start.hand_over(kind)
warm_start.hide_mlflow_if_asked()
