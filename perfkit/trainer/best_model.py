"""Saves a fit's best checkpoint as an MLflow model, and spools it."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import tempfile
import zipfile
from collections.abc import Set
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version

from perfkit.core.rng import Randomness
from perfkit.core.warn import logging_only, warn, warn_on_error
from perfkit.errors import PerfkitError
from perfkit.tracking.identity import new_key
from perfkit.tracking.manifests import MODEL_FOLDER, MODEL_MANIFEST, MODEL_PATH, ModelManifest
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.trouble import short_error
from perfkit.trainer.checkpoint_uploads import main_saver
from perfkit.trainer.model_copy import ModelCopy, standalone_copy
from perfkit.trainer.model_signature import signature_of
from perfkit.trainer.packages import overrides

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_packages_distributions = functools.cache(metadata.packages_distributions)


def log_best_model(run: TrackedRun, trainer: Trainer, batch: Any, registered_name: str | None) -> None:
    """Logs the best checkpoint, or the final weights if there is none. The trainer's model stays as it is."""
    with (
        warn_on_error(lambda error: f"perfkit could not log the best model ({short_error(error)})."),
        Randomness(torch.device("cpu")).forked(),
        standalone_copy(trainer.lightning_module) as copy,
        tempfile.TemporaryDirectory() as folder,
    ):
        saver = main_saver(trainer.checkpoint_callbacks)
        path = os.fspath(saver.best_model_path) if saver else ""
        step = _load_weights(copy, path, trainer)
        _save(copy, batch, Path(folder, MODEL_FOLDER))
        ModelManifest(
            key=new_key(),
            step=step,
            checkpoint=os.path.basename(path) or None,
            registered_name=registered_name,
        ).save(Path(folder, MODEL_MANIFEST))
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        with zipfile.ZipFile(archive := Path(folder, "model.zip"), "w") as packed:
            for file in files:
                packed.write(file, file.relative_to(folder))
                file.unlink()
        run.log_file(MODEL_PATH, archive)


def _load_weights(copy: ModelCopy, path: str, trainer: Trainer) -> int:
    """Loads the checkpoint at `path`, if there is one, and returns the weights' step."""
    model, step, loaded = copy.model, trainer.global_step, set()
    if path:
        checkpoint = _read(path, trainer)
        model.on_load_checkpoint(checkpoint)
        # The copy's modules are not compiled.
        state = {key.replace("_orig_mod.", ""): value for key, value in checkpoint["state_dict"].items()}
        model.load_state_dict(state, strict=model.strict_loading)
        own = model.state_dict(keep_vars=True)
        step, loaded = checkpoint.get("global_step", step), {id(own.get(key)) for key in state}
    if any(id(tensor) not in loaded for tensor in copy.without_values):
        raise PerfkitError("its weights are sharded, so it needs a ModelCheckpoint that saves them all")
    return int(step)


def _read(path: str, trainer: Trainer) -> dict[str, Any]:
    """Reads a checkpoint on this rank alone, which a strategy cannot."""
    package = trainer.fit_loop.__module__.partition(".")[0]
    fabric = "lightning.fabric" if package == "lightning" else "lightning_fabric"
    if os.path.isdir(path):
        return import_module(f"{fabric}.utilities.load")._load_distributed_checkpoint(Path(path))
    if os.path.isfile(path):
        return torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    with import_module(f"{fabric}.utilities.cloud_io").get_filesystem(path).open(path, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=False)


def _save(copy: ModelCopy, batch: Any, folder: Path) -> None:
    model, flavor = copy.model, import_module("mlflow.pytorch")
    for module in model.modules():
        if "_device" in vars(module):  # Lightning's own note of it
            vars(module)["_device"] = torch.device("cpu")
    model.eval()
    with_weights = [child for child in model.children() if any(True for _ in child.parameters())]
    if not overrides(type(model), "forward") and "forward" not in vars(model) and len(with_weights) == 1:
        vars(model)["forward"] = with_weights[0]
    options: dict[str, Any] = {"pip_requirements": _requirements(copy.packages)}
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            options["signature"] = signature_of(model, batch)
    except Exception as error:
        warn(
            f"The best model is logged without a signature ({short_error(error)}). Give it a forward "
            "method, and set its example_input_array to that method's arguments."
        )
    if "serialization_format" in inspect.signature(flavor.save_model).parameters:
        options["serialization_format"] = "pickle"  # An export refuses a forward that branches on its data.
    # Its warning advises an argument that the user cannot give here.
    with logging_only("mlflow.pytorch", logging.ERROR):
        flavor.save_model(model, str(folder), **options)


def _requirements(packages: Set[str]) -> list[str]:
    """Returns pinned requirements. MLflow would find them by loading the model in another process."""
    known = _packages_distributions()
    names = {name for package in {*packages, "torch", "cloudpickle"} for name in known.get(package, ())}
    return sorted(f"{name}=={Version(metadata.version(name)).public}" for name in names)
