"""Search batch size, precision and memory budget with Optuna, and compare the trials.

pip install optuna
python examples/optuna_sweep.py [TRIALS]
"""

import os
import sys

import mlflow
import optuna
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit

EXPERIMENT = "optuna-sweep"
STORE = os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlruns/mlflow.db")


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = ([nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()] for _ in range(4))
        self.net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(32, 32))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch), batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def objective(trial):
    batch_size = trial.suggest_categorical("batch_size", [128, 256, 512])
    precision = trial.suggest_categorical("precision", ["32-true", "bf16-mixed"])
    budget = trial.suggest_float("budget", 0.6, 0.9, step=0.1)
    torch.manual_seed(0)
    profiler = perfkit.StepProfiler()
    with mlflow.start_run(run_name=f"trial-{trial.number}", nested=True):
        trainer = pl.Trainer(
            max_epochs=1,
            devices=1,
            precision=precision,
            logger=perfkit.mlflow_logger(EXPERIMENT),  # It logs to the open run.
            callbacks=[profiler, perfkit.ActivationCheckpointing(budget=round(budget, 1))],
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(Autoencoder(), DataLoader(torch.randn(8192, 32), batch_size=batch_size))
    return profiler.summary["summary/samples_per_s"], profiler.summary["summary/peak_mib"]


mlflow.set_tracking_uri(STORE)
mlflow.set_experiment(EXPERIMENT)
study = optuna.create_study(directions=["maximize", "minimize"], sampler=optuna.samplers.TPESampler(seed=0))
with mlflow.start_run(run_name="sweep"):
    # A budget that no plan can meet fails its trial, and the sweep goes on.
    study.optimize(objective, n_trials=int(sys.argv[1]) if sys.argv[1:] else 3, catch=perfkit.BudgetError)

# In a shell: perfkit compare --parent sweep --sort "samples_per_s DESC"
print(perfkit.compare(parent="sweep", sort="samples_per_s DESC", tracking_uri=STORE))
