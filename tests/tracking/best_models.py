"""Trains under each strategy with `best_model`, and loads the models where perfkit cannot be imported."""

import sys
from unittest import mock

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import perfkit
from tests.support.profiling import loader, make_trainer
from tests.support.tracking import WriterInProcess

SCORES = (3.0, 1.0, 2.0, 5.0, 0.5, 4.0)  # by epoch
INPUT = torch.linspace(-1, 1, 20).reshape(5, 4)


class Scored(pl.LightningModule):
    """Its second epoch is the best of the first four, and its code names perfkit."""

    def __init__(self, budget=None):
        super().__init__()
        torch.manual_seed(0)
        self.budget = budget
        hidden = [layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.GELU())]
        self.net = nn.Sequential(nn.Linear(4, 16), nn.GELU(), *hidden, nn.Linear(16, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.log("score", SCORES[self.current_epoch], sync_dist=True)

    def configure_callbacks(self):
        return [perfkit.ActivationCheckpointing(self.budget)] if self.budget else []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Sharded(Scored):
    def configure_model(self):
        for unit in (self.net[2], self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


STRATEGIES = {
    "one device": lambda: "auto",
    "placement": lambda: perfkit.PlacementStrategy({"net": "cpu"}),
    "ddp": DDPStrategy,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=4, tensor_parallel_size=1),
    "pipeline": lambda: perfkit.PipelineStrategy(["net.4"], microbatches=2, replicas=2, timeout=60),
    "layer parallel": lambda: perfkit.LayerParallelStrategy({"net.2": "filter", "net.4": "channel"}),
}


def train(logger, model=None, epochs=3, saver=None, ckpt_path=None, *, also=(), **options):
    saver = saver or ModelCheckpoint(monitor="score", save_top_k=2)
    options = {"enable_checkpointing": True, "max_epochs": epochs, "log_every_n_steps": 1} | options
    trainer = make_trainer(saver, *also, logger=logger, **options)
    trainer.fit(Scored() if model is None else model, loader(8 * trainer.world_size, 8), ckpt_path=ckpt_path)
    return trainer


def best_output(name, budget, devices=1, strategy=None):
    """Registers the best model as `name`, and returns what the model gave for INPUT after that epoch."""

    class Watch(pl.Callback):
        output = None

        def on_save_checkpoint(self, trainer, module, checkpoint):
            if trainer.current_epoch == 1:
                state = checkpoint["state_dict"].items()
                whole = {key: it.full_tensor() if hasattr(it, "full_tensor") else it for key, it in state}
                if trainer.is_global_zero:
                    (plain := Scored()).load_state_dict(whole)
                    self.output = plain(INPUT).tolist()

    kind = Sharded if name.startswith("fsdp2") else Scored
    options = {"strategy": strategy or STRATEGIES[name](), "devices": devices, "also": [watch := Watch()]}
    train(perfkit.mlflow_logger(name, best_model=name), kind(budget), **options)
    return watch.output


def on_each_rank(names, budget, devices):
    with mock.patch("perfkit.tracking.supervisor.WriterProcess", WriterInProcess):
        return {name: best_output(name, budget, devices) for name in names}


def load_without_perfkit(tracking_uri, names):
    """Returns each model's outputs by both of MLflow's loaders."""
    import mlflow

    for name in [name for name in sys.modules if name.partition(".")[0] in ("perfkit", "tests")]:
        sys.modules[name] = None  # Importing it raises.
    mlflow.set_tracking_uri(tracking_uri)
    return {
        name: (
            mlflow.pytorch.load_model(f"models:/{name}/1")(INPUT).tolist(),
            mlflow.pyfunc.load_model(f"models:/{name}/1").predict(INPUT.numpy()).tolist(),
        )
        for name in names
    }
