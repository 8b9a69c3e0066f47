"""The internals of autograd: its engine, its nodes and what they save."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from types import FrameType, FunctionType
from typing import Any

import torch

from perfkit._torch.release import RELEASE, private
from perfkit.patches import Patches

next_node_number = private("torch.autograd:_get_sequence_nr")
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
is_forward_ad_enabled = private("torch._C:_is_fwd_grad_enabled")
in_func_transform = private("torch._C:_are_functorch_transforms_active")
# The pack and unpack hooks in force, or None.
top_saved_tensor_hooks = functools.partial(
    private("torch._C._autograd:_top_saved_tensors_default_hooks"), True
)
_SavedTensor = private("torch._C._autograd:SavedTensor")
_CHECKPOINT = "torch.utils.checkpoint"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def gradient_device(node: Any, slot: int) -> torch.device:
    """Returns the device on which a node expects the gradient in `slot`."""
    return node._input_metadata[slot].device


def in_custom_function() -> bool:
    """Whether a custom Function's forward runs. It turns forward-mode gradients off, as inference does."""
    return not is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def wrap_backward(patches: Patches, around: Callable[..., Any]) -> None:
    """Wraps every backward pass. `around` gets the original, then roots, gradients, retain and create."""
    patches.wrap(torch.autograd, "_engine_run_backward", around)


def _redispatch(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs a Python function of torch past its own check for overrides."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    unchecked = FunctionType(func.__code__, func.__globals__ | checks, None, func.__defaults__)
    unchecked.__kwdefaults__ = func.__kwdefaults__
    return unchecked(*args, **kwargs)


# Lets a function mode that is handling `backward` or `grad` stay active for what that runs.
redispatch_backward = private("torch.overrides:redispatch_function") if RELEASE >= (2, 13) else _redispatch


def function_of(node: Any) -> Any:
    """Returns the custom `Function` whose backward the node runs, or None."""
    return getattr(node, "_forward_cls", None)


def saved_by(node: Any) -> list[Any]:
    """Returns what a node holds for backward, without unpacking what hooks have packed."""
    held: list[Any] = []
    for name in _saved_attributes(node.__class__):
        with suppress(RuntimeError):  # An earlier backward pass has freed it.
            held += (
                _contents(getattr(node, name))
                if RELEASE >= (2, 10)
                else _contents_by_interrupting(node, name)
            )
    return held


def is_checkpoint_hook(hook: Any) -> bool:
    """Whether a pack or unpack hook is that of `torch.utils.checkpoint`."""
    return getattr(hook, "__module__", None) == _CHECKPOINT


@functools.lru_cache(maxsize=1024)
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _contents(saved: Any) -> list[Any]:
    if isinstance(saved, tuple | list):
        return [item for part in saved for item in _contents(part)]
    if not isinstance(saved, _SavedTensor):
        return [saved]
    if is_checkpoint_hook(hook := saved.unpack_hook):
        return _checkpoint_inputs([cell.cell_contents for cell in hook.__closure__ or ()])
    return [saved.data]


class _Unpacking(Exception):
    """Carries the local variables of an unpack hook that was about to run."""


def _contents_by_interrupting(node: Any, name: str) -> list[Any]:
    """Returns what a node has saved under `name`, on torch 2.9.

    torch 2.9 shows a saved tensor only by unpacking it, so a hook is stopped before its first line.
    """

    def interrupt(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            raise _Unpacking(list(frame.f_locals.values()), frame.f_globals.get("__name__"))

    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    unpacked, previous = "saved_tensors" if is_custom else name.removeprefix("_raw"), sys.gettrace()
    try:
        sys.settrace(interrupt)
        return [getattr(node, unpacked)]
    except _Unpacking as stopped:
        variables, module = stopped.args
    finally:
        sys.settrace(previous)
    return _checkpoint_inputs(variables) if module == _CHECKPOINT else variables


def _checkpoint_inputs(variables: list[Any]) -> list[Any]:
    """Returns the inputs of a checkpointed block, found among the variables of its unpack hook."""
    held = []
    for frame in variables:
        if hasattr(frame, "saved_args"):
            held += _contents(frame.saved_args)
        elif (saver := getattr(frame, "input_saver", None)) is not None and saver.grad_fn is not None:
            held += saved_by(saver.grad_fn)
    return held
