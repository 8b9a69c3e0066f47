"""What is loaded once for xdist's workers and all ranks, so that each of them is spared seconds."""

import gc
from importlib import import_module
from pathlib import Path

from matplotlib.figure import Figure

from perfkit._torch.extensions import extension_names
from perfkit.formats.graph import StepGraph
from perfkit.recompute.planning.planner import Planner
from perfkit.report.pictures import to_svg
from tests.support.lookup_caches import cache_lookups

for name in (
    "perfkit.cli.self_check.preload",
    "perfkit.pipeline.measuring",
    "perfkit.placement.commands.placement_files",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
    "mlflow.store.tracking.sqlalchemy_store",
    "sqlalchemy.dialects.sqlite",
    "pytest",
):
    import_module(name)
cache_lookups()
extension_names()  # It reads each library that is loaded.
to_svg(Figure().subplots().figure)  # The first picture loads the fonts.
Planner(StepGraph.load(Path(__file__).parents[1] / "samples/step-graph-v1.json")).lowest(0)  # numba loads.
gc.freeze()
gc.set_threshold(50_000)  # Python 3.11's 700 takes a twentieth of a small fit's time.
