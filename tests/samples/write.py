"""Writes a real file of each stored format, with whichever perfkit is on the path. It uses only public names.

    PYTHONPATH=<a release's source> python -P tests/samples/write.py tests/samples/<release>

tests/compatibility/test_stored_files.py opens those files, and resumes the checkpoints.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit

STEPS = 12  # in an epoch
ON_TWO_RANKS = ("pipeline", "layer-parallel")


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Tanh()) for _ in range(6)))
        self.double()

    def training_step(self, batch, batch_idx):
        loss = (self.blocks(batch) - batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def options_of(name, **launch):
    """Returns the Trainer's arguments for the checkpoint of that name."""
    if name == "callbacks":
        callbacks = [perfkit.StepProfiler(), perfkit.ActivationCheckpointing(0.6)]
        return {"callbacks": callbacks, "logger": perfkit.mlflow_logger("sample", run_name="first")}
    if name == "placement":
        return {"strategy": perfkit.PlacementStrategy("auto", devices=["cpu"])}
    if name == "pipeline":
        callbacks = [perfkit.PlacementTuner(2, steps_per_trial=1), perfkit.ActivationCheckpointing("min")]
        return {"strategy": perfkit.PipelineStrategy(**launch), "callbacks": callbacks, "devices": 2}
    return {"strategy": perfkit.LayerParallelStrategy(**launch), "devices": 2}


def fit(epochs, ckpt_path=None, **options):
    """Every rank gets the same batch at every step, so that each strategy learns what plain training does."""
    off = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    usual = dict.fromkeys(off, False) | {"accelerator": "cpu", "precision": "64-true", "log_every_n_steps": 1}
    trainer = pl.Trainer(max_epochs=epochs, use_distributed_sampler=False, **usual | options)
    batch = torch.linspace(-2, 2, 512 * 8, dtype=torch.float64).view(512, 8).sin()
    trainer.fit(Net(), DataLoader([batch] * STEPS, batch_size=None), ckpt_path=ckpt_path)
    return trainer


class Save(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, module):
        trainer.save_checkpoint(f"out/{self.name}.ckpt")
        for callback in trainer.callbacks:
            if isinstance(callback, perfkit.PlacementTuner) and trainer.is_global_zero:
                Path("out/tuning-state.json").write_text(callback.state_dict()["tuning"])
        if getattr(trainer.strategy, "plan", None) and trainer.is_global_zero:
            trainer.strategy.plan.save(f"out/{self.name}-plan.json")
        for header in Path("mlruns").rglob("header.json") if self.name == "callbacks" else ():
            shutil.copytree(header.parent, "out/spool", ignore=shutil.ignore_patterns("*.lock", "delivered"))


def _export_run():
    """Keeps the run as JSON, since a database opens only under the MLflow release that made it."""
    from mlflow import MlflowClient

    client = MlflowClient("sqlite:///mlruns/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("sample").experiment_id])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    series = {key: [[point.step, point.value] for point in points] for key, points in histories.items()}
    tags = {key: value for key, value in run.data.tags.items() if not key.startswith("mlflow.")}
    Path("out/run").mkdir()
    Path("out/run/run.json").write_text(
        json.dumps({"params": run.data.params, "tags": tags, "series": series})
    )
    only_json = shutil.ignore_patterns("*.svg", "*.html", "*.txt", "*.png")
    shutil.copytree(client.download_artifacts(run.info.run_id, ""), "out/run/artifacts", ignore=only_json)


def _write_all():
    Path("out").mkdir()
    os.environ["PERFKIT_CACHE"] = os.path.abspath("cache")
    torch.set_num_threads(1)
    for name in (*ON_TWO_RANKS, "callbacks"):
        options = options_of(name, start_method="fork")
        fit(1, **options | {"callbacks": [*options.get("callbacks", []), Save(name)]})
    _export_run()
    logs = pl.loggers.CSVLogger("logs")
    fit(1, **options_of("placement"), callbacks=[Save("placement")], logger=logs)
    shutil.copy(next(Path("logs").rglob("devices.json")), "out/device-graph.json")
    shutil.copy(next(Path("cache").rglob("*.json")), "out/kernel-times.json")
    perfkit.benchmark(nn.Linear(8, 8), torch.ones(2, 8), runs=3).save("out/benchmark.json")
    sweep = ["--layer", "linear", "--variant", "bf16", "--batch-size", "2", "--runs", "3"]
    command = [sys.executable, "-m", "perfkit", "bench", *sweep, "--output", "out/bench-results.json"]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _write_all()
        for file in Path("out").rglob("*.json*"):
            file.write_text(file.read_text().replace(folder, "/moved/away").replace(__file__, "write.py"))
        shutil.copytree("out", target)
