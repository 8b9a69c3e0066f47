"""What is loaded once for xdist's workers and all ranks, so that each of them is spared seconds."""

import gc
from importlib import import_module

for name in (
    "perfkit.cli.self_check.preload",
    "perfkit.pipeline.planning.costs",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
    "matplotlib.backends.backend_svg",
    "mlflow.store.tracking.sqlalchemy_store",
    "pytest",
    "tests.support.plugin_cache",
):
    import_module(name)
gc.freeze()
gc.set_threshold(5000)  # Python 3.11's 700 takes a twentieth of a small fit's time.
