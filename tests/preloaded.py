"""What the forking server loads once, so that each of its processes is spared seconds."""

import gc
from importlib import import_module

gc.disable()  # Imports make millions of objects and no garbage.
for name in (
    "torch._dynamo",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
    "matplotlib.backends.backend_svg",
    "mlflow.store.tracking.sqlalchemy_store",
    "pytest",
):
    import_module(name)
perfkit = import_module("perfkit")
for name in perfkit.__all__:
    getattr(perfkit, name)
import_module("numba.core.registry").cpu_target.target_context.refresh()  # Else a first kernel does it.
gc.freeze()
gc.enable()
