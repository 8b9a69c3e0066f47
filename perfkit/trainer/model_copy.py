"""A copy of a trained model that stands alone: on the CPU, with the user's code, and with nothing of perfkit.

It goes through a pickle, so it is the very model that another process will load.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import functools
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

# Their objects, hooks and patches serve training only.
_OF_TRAINING = ("perfkit.", "torch.distributed.fsdp.", "torch.distributed.tensor.", "mlflow.")
_OF_THE_FIT = {"Trainer", "Logger", "Callback", "DataLoader", "DeviceMesh", "ProcessGroup"}
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric"}
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")
_NONE = type(None), ()


class ModelCopy(NamedTuple):
    """A model that stands alone, and what it needs."""

    model: Any
    packages: set[str]  # that loading it imports
    without_values: list[Tensor]  # They were sharded, so only a checkpoint can fill them.


@contextlib.contextmanager
def standalone_copy(module: nn.Module) -> Iterator[ModelCopy]:
    """Gives the copy. Within the block, cloudpickle puts the user's own modules into a pickle."""
    with contextlib.ExitStack() as registrations:
        pickler = _Pickler(file := io.BytesIO(), registrations)
        pickler.dump(module)
        file.seek(0)
        yield ModelCopy(_Unpickler(file, pickler.copies).load(), pickler.packages, pickler.without_values)


def _homes(item: object) -> list[str]:
    """Returns the modules that define an object: for a class or an instance, those of all its bases."""
    if isinstance(item, functools.partial):
        return _homes(item.func)
    if isinstance(item, MethodType):
        return _homes(item.__func__)
    if isinstance(item, ModuleType):
        return [item.__name__]
    if isinstance(item, FunctionType):  # A wrapper takes the `__module__` of what it wraps.
        return [item.__module__ or "", item.__globals__.get("__name__", "")]
    return [str(base.__module__) for base in (item if isinstance(item, type) else type(item)).__mro__]


def _serves_training(item: object) -> bool:
    if any(f"{home}.".startswith(_OF_TRAINING) for home in _homes(item)):
        return not isinstance(item, nn.Module | Tensor)
    return not isinstance(item, nn.Module) and any(
        base.__name__ in _OF_THE_FIT and base.__module__.partition(".")[0] in _FRAMEWORKS
        for base in type(item).__mro__
    )


@functools.cache
def _is_users(name: str) -> bool:
    """Whether a module is Python code outside the installed packages, which another process may lack."""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    is_installed = any(Path(file).is_relative_to(folder) for folder in installed) or "site-packages" in file
    return file.endswith(".py") and not is_installed and name.partition(".")[0] not in _FRAMEWORKS


class _Pickler(cloudpickle.CloudPickler):
    """Leaves out what serves training. Tensors are copied beside the pickle, so they are held only once."""

    def __init__(self, file: io.BytesIO, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._registrations = registrations
        self._originals: list[Tensor] = []  # so that no id is used twice
        self.copies: dict[int, Tensor] = {}
        self.packages: set[str] = set()
        self.without_values: list[Tensor] = []

    def persistent_id(self, item: object) -> int | None:
        is_sharded = type(item).__name__ == "DTensor"
        if not (isinstance(item, Tensor) and (is_sharded or type(item) in (Tensor, nn.Parameter))):
            return None
        if id(item) not in self.copies:
            if is_sharded or item.is_meta:
                twin = torch.empty(item.shape, dtype=item.dtype, device="cpu")
            else:
                twin = item.detach().to("cpu", copy=True)
            if isinstance(item, nn.Parameter):
                twin = nn.Parameter(twin, item.requires_grad)
            self.without_values += [twin] if is_sharded or item.is_meta else []
            self.copies[id(item)] = twin
            self._originals.append(item)
        return id(item)

    def reducer_override(self, item: Any) -> Any:
        if _serves_training(item):
            return _NONE
        if isinstance(item, nn.Module):
            return _reduce_module(item)
        if isinstance(item, type | FunctionType | ModuleType):
            self._note_home(_homes(item)[0])
        reduced = super().reducer_override(item)
        if isinstance(item, type) and getattr(reduced, "__len__", int)() > 2:
            # Without cloudpickle's id for the class, loading makes a new one. With it, loading in this
            # process would replace the methods of the user's class.
            make, arguments, *rest = reduced
            return make, (*arguments[:-2], None, arguments[-1]), *rest
        return reduced

    def _note_home(self, name: str) -> None:
        if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
            return
        if _is_users(name):
            cloudpickle.register_pickle_by_value(module := sys.modules[name])
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        else:
            self.packages.add(name.partition(".")[0])


def _reduce_module(module: nn.Module) -> Any:
    """Reduces a module to what it was before `torch.compile`, FSDP, autologging or perfkit changed it."""
    if type(module).__name__ == "OptimizedModule":
        return copy.copy, (next(module.children()),)
    kind = next(base for base in type(module).__mro__ if not _serves_training(base))
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    # torch refuses to pickle a parametrized module only because its class has no name to import.
    state: Any = vars(module) if is_parametrized(module) else module.__getstate__()
    if isinstance(state, dict):
        unset = _COMPILED_METHODS if state.get("_compiler_ctx") else ()
        state = {
            name: _own_hooks(value) if name.endswith("_hooks") and isinstance(value, dict) else value
            for name, value in state.items()
            if not (name in unset or name.startswith("__composable_api"))
            and not (hasattr(kind, name) and _is_patch(value, getattr(kind, name)))
        } | ({"_compiler_ctx": None} if unset else {})
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]


def _is_patch(value: object, of_class: object) -> bool:
    """Whether an attribute that hides a method serves training, or is that method, as DDP leaves it."""
    return _serves_training(value) or (isinstance(value, MethodType) and value.__func__ is of_class)


def _own_hooks(hooks: dict[Any, Any]) -> dict[Any, Any]:
    kept = ((key, it) for key, it in hooks.items() if not _serves_training(getattr(it, "hook", it)))
    return type(hooks)(kept)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: dict[int, Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]
