"""A model's MLflow signature, from calls of its `forward` on an example."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

_ROWS = 2
_Shapes = dict[str, list[int]]


def first_rows(batch: Any, batch_size: int | None) -> Any:
    """Returns a CPU copy of a batch's first two samples, or of all of it if it has no evident size."""

    def rows(tensor: Tensor) -> Tensor:
        return (tensor[:_ROWS] if batch_size and tensor.dim() else tensor).detach().to("cpu", copy=True)

    return apply_to_collection(dict(batch) if isinstance(batch, Mapping) else batch, Tensor, rows)


def signature_of(model: nn.Module, batch: Any) -> ModelSignature:
    """Returns the signature for `example_input_array`, else for what `forward` takes of `batch`."""
    from mlflow.models import ModelSignature

    parameters = inspect.signature(getattr(model.forward, "forward", model.forward))
    if (example := getattr(model, "example_input_array", None)) is None:
        example = _arguments_in(batch, parameters)
    if isinstance(example, Mapping):
        call = parameters.bind(**example)
    else:
        call = parameters.bind(*(example if isinstance(example, list | tuple) else [example]))
    inputs, outputs = _named(call.arguments), _named(model(*call.args, **call.kwargs))
    if not (inputs and outputs):
        raise PerfkitError("its forward does not take and return tensors")
    input_shapes, output_shapes = _shapes(inputs), _shapes(outputs)
    # Texts and images may differ in size, and MLflow refuses any input that the signature does not allow.
    for axis, size in {it for tensor in inputs.values() for it in enumerate(tensor.shape) if it[0]}:
        with contextlib.suppress(Exception):  # It is the model's way to refuse that size.
            smaller = apply_to_collection((call.args, call.kwargs), Tensor, _halved, axis, size)
            _free_what_differs(output_shapes, _named(model(*smaller[0], **smaller[1])))
            halved = {name: _halved(tensor, axis, size) for name, tensor in inputs.items()}
            _free_what_differs(input_shapes, halved)
    return ModelSignature(_schema(inputs, input_shapes), _schema(outputs, output_shapes))


def _arguments_in(batch: Any, signature: inspect.Signature) -> Any:
    """Returns the items of a batch that `forward` names, or as many from its front as `forward` needs."""
    if batch is None:
        raise PerfkitError("no batch was seen")
    parameters = signature.parameters.values()
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    needed = [it.name for it in named if it.default is it.empty]
    if isinstance(batch, Mapping):
        if not batch.keys() >= set(needed):
            return (batch,)
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters)
        keys = [key for key in batch if takes_any or key in signature.parameters]
        return {key: batch[key] for key in keys if key in needed or key != "labels"}
    return tuple(batch[: len(needed) or 1]) if isinstance(batch, list | tuple) else batch


def _named(data: Any, name: str = "") -> dict[str, Tensor]:
    """Returns the tensors in nested containers, each under its key or its position."""
    if isinstance(data, Tensor):
        return {name: data}
    if isinstance(data, Mapping):
        parts = [(str(key), item) for key, item in data.items()]
    else:
        items = data if isinstance(data, list | tuple) else tensors_in(data)
        parts = [(f"{name or 'output'}_{index}", item) for index, item in enumerate(items)]
    return {key: tensor for part, item in parts for key, tensor in _named(item, part).items()}


def _halved(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.narrow(axis, 0, max(size // 2, 1)) if tensor.shape[axis : axis + 1] == (size,) else tensor


def _shapes(tensors: Mapping[str, Tensor]) -> _Shapes:
    return {name: [-1, *tensor.shape[1:]] if tensor.dim() else [] for name, tensor in tensors.items()}


def _free_what_differs(shapes: _Shapes, tensors: Mapping[str, Tensor]) -> None:
    for name, shape in shapes.items():
        shape[:] = [it if it == other else -1 for it, other in zip(shape, tensors[name].shape, strict=True)]


def _schema(tensors: Mapping[str, Tensor], shapes: _Shapes) -> Any:
    """A single tensor has no name, because that is how MLflow's `pyfunc` passes it to a torch model."""
    from mlflow.types import Schema, TensorSpec

    return Schema(
        [
            TensorSpec(
                torch.empty(0, dtype=it.dtype).numpy().dtype, shapes[name], name if len(tensors) > 1 else None
            )
            for name, it in tensors.items()
        ]
    )
