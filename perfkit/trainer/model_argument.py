"""Turns a command's MODEL argument into a LightningModule and a batch."""

from __future__ import annotations

import difflib
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError
from perfkit.trainer.packages import PACKAGES, from_each_package

DEFAULT_BATCH_SIZE = 8
_FUNCTION_HINT = "package.module:function, where the function returns a LightningModule and a batch"


class Classifier(LightningModule):
    """Trains a torchvision classifier with cross-entropy and SGD."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        heads = tensors_in(self.model(images))  # Some have auxiliary heads.
        return torch.stack([nn.functional.cross_entropy(logits, labels) for logits in heads]).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def load_model(name: str, batch_size: int | None = None) -> tuple[LightningModule, Any]:
    """Returns the module and batch for a torchvision name or for `package.module:function`.

    A torchvision classifier gets random images of its native size.
    """
    name = name.strip()
    if ":" not in name:
        return _from_torchvision(name, DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    if batch_size is not None:
        raise PerfkitError(f"{name} makes its own batch. Leave --batch-size out, or change the function.")
    return _from_function(name)


def run_one_step(module: LightningModule, batch: Any, callback: Any, logger: Any) -> None:
    """Trains on one batch, on a GPU if there is one, with the module's own Lightning package."""
    package = next(p for p in map(import_module, PACKAGES) if isinstance(module, p.LightningModule))
    batches: Any = [batch]
    with without_lightnings_advice():
        package.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            max_epochs=1,
            limit_val_batches=0,
            deterministic="warn" if torch.cuda.is_available() else None,
            logger=logger,
            callbacks=[callback],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(
            module.train(),
            torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda same: same),
        )


@contextmanager
def without_lightnings_advice() -> Iterator[None]:
    """Silences Lightning's tips and warnings, which would bury a command's own output."""
    for package in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning")
        yield


def _from_torchvision(name: str, batch_size: int) -> tuple[LightningModule, Any]:
    try:
        from torchvision import models
    except ImportError:
        raise PerfkitError(
            f"MODEL {name!r} needs torchvision. Install it, or give {_FUNCTION_HINT}."
        ) from None
    known = models.list_models(module=models)
    if name.lower() not in known:
        nearest = ", ".join(difflib.get_close_matches(name.lower(), known)) or "resnet50"
        raise PerfkitError(
            f"MODEL {name!r} is not a torchvision classifier. Try {nearest}, or {_FUNCTION_HINT}."
        )
    if batch_size < 1:
        raise PerfkitError(f"--batch-size is {batch_size}. Give 1 or more.")
    pixels = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    batch = torch.randn(batch_size, 3, pixels, pixels), torch.randint(10, (batch_size,))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The default weight initialization", FutureWarning)
        return Classifier(models.get_model(name)), batch


def _from_function(name: str) -> tuple[LightningModule, Any]:
    module_name, _, function_name = (part.strip() for part in name.rpartition(":"))
    if str(Path.cwd()) not in sys.path:  # As `python -m` would.
        sys.path.insert(0, str(Path.cwd()))
    try:
        function = getattr(import_module(module_name), function_name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise PerfkitError(f"MODEL {name!r} cannot be imported ({error}). Give {_FUNCTION_HINT}.") from None
    try:
        made = function()
    except Exception as error:
        raise PerfkitError(
            f"MODEL {name!r} failed when called without arguments: {error!r}. Fix that function."
        ) from None
    is_pair = isinstance(made, tuple | list) and len(made) == 2
    if not is_pair or not isinstance(made[0], from_each_package("core", "LightningModule")):
        found = f"({type(made[0]).__name__}, ...)" if is_pair else f"a {type(made).__name__}"
        raise PerfkitError(f"MODEL {name!r} returned {found}. Give {_FUNCTION_HINT}.")
    return made[0], made[1]
