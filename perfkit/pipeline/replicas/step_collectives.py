"""Runs the collectives of the user's step over the replicas.

The step runs many times, and not equally often on all ranks, so its collectives cannot go to the backend.
Each becomes two ops that the step's observers can follow: a gather of every replica's input, and a write
of the result. The gather goes over the host, as a message that says what it is. So a replica whose step has
ended or failed can answer "nothing", and no other waits for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from perfkit._torch.distributed import collective_methods, hide_collectives_from_modes
from perfkit.core.source_lines import refuse_call
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError
from perfkit.microbatch import outside
from perfkit.microbatch.events import real_value
from perfkit.microbatch.rules import NotExact
from perfkit.patches import Patches
from perfkit.pipeline.replicas.world import Answers, Replicas
from perfkit.pipeline.runtime.collectives import called_name, collective_error
from perfkit.pipeline.runtime.weights import StageWeights

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("SUM", "AVG"), torch.add),
    **{"PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum},
    **{"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor},
}
_SAME_AS = {
    **dict.fromkeys(("_allgather_base", "all_gather_single"), "allgather_single"),
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
}


class OutOfStep(NotExact):
    """Another replica does not run the collective that this one runs."""


class _Done:
    """The handle of a collective that has ended."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = is_success = wait


def serve_collectives(patches: Patches, replicas: Replicas, weights: StageWeights) -> None:
    """Every collective of `torch.distributed` ends in a method of the process group."""
    served, checked = _Collectives(replicas, weights), False

    def is_the_steps() -> bool:
        is_near = weights.is_in_step or replicas.answers is not None
        return is_near and dist.group.WORLD is replicas.mesh.for_user and not replicas.mesh.is_talking

    def call(method: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not is_the_steps():
            return original(group, *args, **kwargs)
        serve = getattr(served, _SAME_AS.get(method, method), None)
        if serve is None or group is not replicas.mesh.for_user:
            raise collective_error(called_name())
        if not checked:
            _refuse_stored_size(weights.model, replicas)
            checked = True
        serve(*args, **kwargs)
        return _Done()

    for method in collective_methods():
        patches.wrap(dist.ProcessGroup, method, functools.partial(call, method))
    hide_collectives_from_modes(patches, is_the_steps)


def end_collectives(column: Group) -> None:
    """Answers "nothing" to the other replicas' collectives, until their steps have ended too."""
    while any(message is not None for message in column.all_gather_object(None)):
        pass


def _refuse_stored_size(model: nn.Module, replicas: Replicas) -> None:
    ranks = replicas.mesh.world.size
    for path, module in model.named_modules() if ranks != replicas.count else ():
        for name, value in vars(module).items():
            if "worldsize" in name.lower().replace("_", "") and type(value) is int and value == ranks:
                raise _counts_ranks(f"{path or type(model).__name__}.{name} is {ranks}", replicas)


def _counts_ranks(evidence: str, replicas: Replicas) -> PerfkitError:
    return refuse_call(
        f"training_step runs a collective, and {evidence}, which counts the ranks. Under PipelineStrategy "
        f"the step's world is its {replicas.count} replica(s). Call torch.distributed.get_world_size() and "
        "get_rank() inside the step, or take them from trainer.strategy.device_mesh['replica']."
    )


def _as_op(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Calls it as one op, which one stage executes and later ones replay."""
    if has_torch_function(tensors):
        return handle_torch_function(function, tensors, *tensors)
    return function(*tensors)


def _write(target: Tensor, source: Tensor, compute: Callable[[Tensor], Tensor]) -> None:
    def collective_(target: Tensor, source: Tensor) -> None:  # By its name, it writes its first operand.
        # As with a real collective, autograd does not see the write.
        data = target.data if target.requires_grad else target
        data.copy_(compute(source.detach()).reshape(target.shape))

    _as_op(collective_, target, source)


def _reduction(options: Any) -> Callable[[Tensor], Tensor]:
    operation = getattr(options, "reduceOp", dist.ReduceOp.SUM)
    name = next((name for name in _COMBINE if operation == getattr(dist.ReduceOp, name)), None)
    if name is None:
        raise collective_error("a reduction with a factor")

    def reduce(rows: Tensor) -> Tensor:
        total = functools.reduce(_COMBINE[name], rows)
        return total / len(rows) if name == "AVG" else total

    return reduce


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([real_value(tensor).flatten() for tensor in tensors])


class _Collectives:
    """The methods of a process group, with its arguments."""

    def __init__(self, replicas: Replicas, weights: StageWeights) -> None:
        self._replicas, self._weights = replicas, weights
        self._count, self._index = replicas.count, replicas.index

    def _gathered(self, kind: str, tensor: Tensor) -> Tensor:
        """Returns a row for each replica. `real_value` puts it in the tail, where it is the whole batch's."""

        def gather(own: Tensor) -> Tensor:
            return torch.stack(self._exchange(kind, own.detach()))

        return _as_op(gather, real_value(tensor))

    def _exchange(self, kind: str, own: Tensor) -> list[Tensor]:
        if self._count == 1:
            return [own]
        outside.note_exchange()
        column = self._replicas.column
        answers = Answers.MADE_UP if self._weights.is_lending else self._replicas.answers
        if answers is Answers.MADE_UP:
            return [own] * self._count
        if answers is Answers.NONE:
            raise NotExact("a layer runs a collective in backward")
        if answers is None:
            raise collective_error(kind)
        with column.talking():
            heading = kind, own.numel(), own.dtype
            messages = column.all_gather_object((heading, own.cpu()))
            if any(message is None or message[0] != heading for message in messages):
                raise OutOfStep(f"the replicas' steps do not run the same collectives, at {kind}")
            return [theirs.to(own.device).reshape(own.shape) for _, theirs in messages]

    def _check_room(self, parts: float) -> None:
        if parts != self._count:
            raise _counts_ranks(f"makes room for {parts:g} parts", self._replicas)

    def _fill(self, outputs: Sequence[Tensor], rows: Tensor, pick: Callable[[Tensor], Tensor]) -> None:
        """`pick` gives a row for each output."""
        self._check_room(len(outputs))
        for at, output in enumerate(outputs):
            _write(output, rows, functools.partial(lambda at, rows: pick(rows)[at], at))

    def _own_part(self, rows: Tensor) -> Tensor:
        """Of each replica's input, which has an equal part for every replica."""
        return rows.reshape(len(rows), self._count, -1)[:, self._index]

    def barrier(self, *_: Any, **__: Any) -> None:
        if self._count > 1 and self._replicas.answers is Answers.TRUE:
            self._exchange("barrier", torch.zeros(1, device="cpu"))

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        for tensor in tensors if self._count > 1 else ():
            _write(tensor, self._gathered("all_reduce", tensor), _reduction(opts))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        if self._count > 1:
            rows = self._gathered("reduce", tensors[0])
            if opts.rootRank == self._index:
                _write(tensors[0], rows, _reduction(opts))

    def broadcast(self, tensors: list[Tensor], opts: Any) -> None:
        if self._count > 1:
            _write(tensors[0], self._gathered("broadcast", tensors[0]), lambda rows: rows[opts.rootRank])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> None:
        self._fill(outputs[0], self._gathered("all_gather", inputs[0]), lambda rows: rows)

    def allgather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> None:
        self._check_room(output.numel() / own.numel() if own.numel() else self._count)
        _write(output, self._gathered("all_gather", own), lambda rows: rows)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        rows = self._gathered("gather", inputs[0])
        if opts.rootRank == self._index:
            self._fill(outputs[0], rows, lambda rows: rows)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        parts = inputs[0] if opts.rootRank == self._index else outputs * self._count
        rows = self._gathered("scatter", _flat(parts))
        _write(outputs[0], rows, lambda rows: self._own_part(rows)[opts.rootRank])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> None:
        self.reduce_scatter_single(outputs[0], _flat(inputs[0]), opts)

    def reduce_scatter_single(self, output: Tensor, own: Tensor, opts: Any = None) -> None:
        reduce = _reduction(opts)
        _write(output, self._gathered("reduce_scatter", own), lambda rows: reduce(self._own_part(rows)))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        if len({tensor.numel() for tensor in inputs}) > 1:
            raise collective_error("all_to_all with unequal parts")
        self._fill(outputs, self._gathered("all_to_all", _flat(inputs)), self._own_part)

    def all_to_all_single(
        self, output: Tensor, own: Tensor, taken: Any, given: Any, opts: Any = None
    ) -> None:
        if len({*taken, *given}) > 1:
            raise collective_error("all_to_all_single with unequal parts")
        _write(output, self._gathered("all_to_all", own), self._own_part)
