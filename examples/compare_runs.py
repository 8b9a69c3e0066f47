"""Log two batch sizes to MLflow, and compare the runs. `perfkit ui` then shows them in the browser."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch), batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


run_ids = []
for batch_size in (32, 128):
    logger = perfkit.mlflow_logger("batch-sizes", run_name=f"batch-{batch_size}")
    trainer = pl.Trainer(
        max_epochs=1, devices=1, logger=logger, callbacks=[perfkit.StepProfiler()], log_every_n_steps=10
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(3840, 256), batch_size=batch_size))
    run_ids.append(logger.run_id)

# In a shell: perfkit compare --experiment batch-sizes --html comparison.html
# In CI, add --fail-if-slower 5%. These batch sizes differ, so it would go by time per sample.
comparison = perfkit.compare(run_ids)
print(comparison)  # In a notebook, end a cell with it instead.
Path("comparison.html").write_text(comparison.to_html(), "utf-8")
