"""A fit's settings, as hashes that a checkpoint can hold. A fit with other settings is another run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Set
from numbers import Real
from typing import TYPE_CHECKING, Any

from perfkit.formats.files import Document
from perfkit.tracking.keys import digest
from perfkit.trainer.protocols import HasSettings

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Settings = dict[str, str]
_OF_THE_TRAINER = ("precision", "accumulate_grad_batches", "gradient_clip_val")
# A script that logs all its arguments also logs how long to train, and where to resume.
_ABOUT_RESUMING = re.compile(r"(?i)(^|[/.])((max|min|num|n)_)?(epochs|steps)$|max_time$|resume|ckpt_path$")
_MAX_DEPTH = 8
_TIMEOUT = "timeout", "PipelineRequest"
LOGGED, PERFKIT = "logged ", "perfkit's "


def hashes(values: Mapping[Any, object], prefix: str = "") -> Settings:
    return {f"{prefix}{key}": digest(_text(value)) for key, value in values.items()}


def logged_by_hand(params: Mapping[str, object]) -> Settings:
    return hashes({key: value for key, value in params.items() if not _ABOUT_RESUMING.search(key)}, LOGGED)


def hyperparameters(module: Mapping[Any, object], data: Mapping[Any, object]) -> Settings:
    """Returns the hashes of hyperparameters, without Lightning's entries on how the model was built."""
    own = ("_instantiator", "_class_path")
    module, data = ({key: it[key] for key in it if key not in own} for it in (module, data))
    return hashes(module) | hashes(data, "the data module's ")


def settings_of(trainer: Trainer, module: Any = None, datamodule: Any = None) -> Settings:
    """Returns the hashes of the hyperparameters, of perfkit's arguments, and of the trainer's.

    Before `fit` has given the trainer its module and its data module, pass those too.
    """
    if module is None:
        module, datamodule = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    settings = hyperparameters(module.hparams, datamodule.hparams if datamodule else {})
    settings |= hashes({name: getattr(trainer, name) for name in _OF_THE_TRAINER}, "the trainer's ")
    for part in (trainer.strategy, *trainer.callbacks):  # type: ignore[attr-defined]
        if isinstance(part, HasSettings):
            ours = next(kind for kind in type(part).__mro__ if HasSettings in kind.__bases__)
            settings |= hashes({ours.__name__.replace("Mixin", "Strategy"): part._run_settings()}, PERFKIT)
    return settings


def differences(now: Settings, saved: Settings | None, checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ from a checkpoint's. `saved` are those that its fit began with.

    A model may change a hyperparameter as it trains, so the value in the checkpoint counts as the same too.
    """
    last = hyperparameters(
        checkpoint.get("hyper_parameters") or {}, checkpoint.get("datamodule_hyper_parameters") or {}
    )
    if saved is None:
        saved = now | last
    both = now.keys() & saved.keys()
    names = both | {name for name in now.keys() ^ saved.keys() if not name.startswith(LOGGED)}
    return sorted(name for name in names if now.get(name) not in (saved.get(name), last.get(name, "")))


def _text(value: Any, depth: int = 0) -> str:
    """Returns a text that is the same for equal values in any process: no addresses, and sets in order."""

    def inner(item: object) -> str:
        return _text(item, depth + 1)

    kind = type(value)
    if depth > _MAX_DEPTH:
        return kind.__name__
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(int(value)) if value % 1 == 0 else repr(float(value))  # type: ignore[call-overload]
    if hasattr(value, "__qualname__"):  # a class or a function
        return str(value.__qualname__)
    if hasattr(value, "tolist"):
        with_few = getattr(value, "ndim", 0) == 0 or len(value.reshape(-1)) <= 10_000
        return inner(value.tolist()) if with_few else f"{tuple(value.shape)} {value.sum():.4g}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(key)}: {inner(item)}' for key, item in value.items()))}}}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, Document):
        return inner(value.model_dump())
    if dataclasses.is_dataclass(value):
        # A strategy's timeout changes no result.
        names = [it.name for it in dataclasses.fields(value) if (it.name, kind.__name__) != _TIMEOUT]
        return kind.__name__ + inner({name: getattr(value, name, None) for name in names})
    if kind.__repr__ is object.__repr__ and not kind.__module__.startswith(
        ("lightning", "pytorch_l", "perf")
    ):
        public = {name: item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"}
        return kind.__name__ + _text(public, depth + 3)
    return re.sub(r"( at)? 0x[\da-fA-F]+", "", repr(value))
