"""Has libraries look up once what cannot change. Each of thousands of Trainers and stores would do so."""

import functools
import sys
import traceback
from types import SimpleNamespace

# Lightning reads every installed package to find plugins, torch searches for NVIDIA's driver,
# and MLflow loads every migration to find the last.
LOOKUPS = {
    "lightning_fabric.utilities.registry": "entry_points",
    "torch.cuda": "_device_count_nvml",
    "mlflow.store.db.utils": "_get_latest_schema_revision",
}


def cache_lookups():
    """It covers the libraries that are loaded."""
    for module, name in LOOKUPS.items():
        lookup = getattr(sys.modules.get(module), name, None)
        if lookup and not hasattr(lookup, "cache_info"):
            setattr(sys.modules[module], name, lookup := functools.cache(lookup))
            if name == "_get_latest_schema_revision":  # Now, so that every fork has the answer.
                lookup()
    # For an accelerator that has not started, each `manual_seed` formats the stack, which is deep in a test.
    for module in ("torch.cuda", "torch.xpu", "torch.mtia"):
        if getattr(sys.modules.get(module), "traceback", None) is traceback:
            sys.modules[module].traceback = SimpleNamespace(**vars(traceback) | {"format_stack": list})
