"""What the forking server loads once, so that each of its processes is spared seconds."""

import gc
from importlib import import_module

for name in (
    "perfkit.cli.self_check.preload",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
    "matplotlib.backends.backend_svg",
    "mlflow.store.tracking.sqlalchemy_store",
    "pytest",
    "tests.support.plugin_cache",
):
    import_module(name)
gc.freeze()
gc.set_threshold(700)  # Python's usual pace, which sitecustomize.py slowed for the imports.
