"""Which ranks hold each parameter: moving it between them, lending it to all, and making the model whole."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from perfkit._torch.modules import buffers_of
from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.core.weights import move_optimizer_state
from perfkit.distributed.group import Group
from perfkit.distributed.skeleton import CPU, Spec
from perfkit.microbatch.state import is_data
from perfkit.pipeline.runtime.remote_parameter import RemoteInfo, RemoteParameter

Ranks = tuple[int, ...]


@dataclass(eq=False)
class StageWeight:
    """One parameter, and the ranks that hold it."""

    parameter: Any
    name: str
    holders: Ranks
    spec: Spec
    kind: type
    content: Tensor | None = None  # the holder's, while the parameter is remote on every rank

    @property
    def nbytes(self) -> int:
        return torch.Size(self.spec.shape).numel() * self.spec.dtype.itemsize


class StageWeights:
    """Every method but `own` is collective. A parameter stays the same object throughout."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.model, self.group = model, group
        self.by_id: dict[int, StageWeight] = {}
        # Every rank has every buffer, and that of its home rank counts.
        self.buffer_homes: dict[str, int] = {}
        self.attribute_homes: dict[tuple[str, str], int] = {}  # likewise, by module and attribute
        self.buffers_agree = False
        self.is_open, self.shows_shapes = True, True
        self.is_lending = self.is_in_step = False
        self.may_not_be_whole = False
        self.fetch: Callable[[Iterable[str]], dict[str, Tensor]] | None = None  # while the ranks serve it
        self.joint_run: Any = None  # the `JointRun` that is under way
        self._lends_copies = False
        self._long_loans: list[StageWeight] | None = None

    def __iter__(self) -> Iterator[StageWeight]:
        return iter(self.by_id.values())

    def own(self) -> list[nn.Parameter]:
        return [weight.parameter for weight in self if self.group.rank in weight.holders]

    @contextmanager
    def shapes_shown(self) -> Iterator[None]:
        """A remote weight tells the shape that it has on its holder."""
        before, self.shows_shapes = self.shows_shapes, True
        try:
            yield
        finally:
            self.shows_shapes = before

    def take_stock(self) -> None:
        """Lists the model's parameters. Rank 0's values count for those that are new, as under DDP."""
        known, self.by_id = self.by_id, {}
        for name, parameter in self.model.named_parameters():
            weight = known.get(id(parameter)) or StageWeight(
                parameter, name, (0,), Spec.of(parameter), type(parameter)
            )
            weight.name, self.by_id[id(parameter)] = name, weight
            if isinstance(parameter, RemoteParameter):
                parameter.remote_info = RemoteInfo(name, parameter.remote_info.shape, self)

    def adopt(self, parameter: nn.Parameter, name: str) -> None:
        """While the weights are lent, gives a parameter that was just made to the rank that holds least."""
        if id(parameter) not in self.by_id:
            loads = [0] * self.group.size
            for weight in self:
                loads[weight.holders[0]] += weight.nbytes
            holder = loads.index(min(loads))
            weight = StageWeight(parameter, name, (holder,), Spec.of(parameter), type(parameter))
            self.by_id[id(parameter)] = weight
            self._take_back([weight])

    # Moving.

    def move(self, holders: Mapping[str, Ranks], optimizers: Sequence[Optimizer]) -> None:
        """Each weight goes to its new holders' devices, with its gradient and optimizer state."""
        group, rank = self.group, self.group.rank
        self.agree_on_buffers()
        for ranks in sorted({ranks for ranks in holders.values() if len(ranks) > 1 and optimizers}):
            group.form_group(ranks)  # for the sum of a tied weight's gradients
        with _plainly():
            for weight in self:
                parameter, source = weight.parameter, weight.holders[0]
                for receiver in (other for other in holders[weight.name] if other not in weight.holders):
                    if rank == source:
                        states = [optimizer.state.get(parameter) for optimizer in optimizers]
                        group.send((parameter.data, parameter.grad, states), receiver)
                    elif rank == receiver:
                        self._arrive(weight, optimizers, *group.receive(source))
                weight.holders = holders[weight.name]
                weight.spec = weight.spec._replace(on_host=group.device.type == "cpu")
                if rank in weight.holders:
                    _put_on(parameter, group.device)
                    continue
                parameter.grad = None
                self._empty(weight)
                for optimizer in optimizers:
                    optimizer.state.pop(parameter, None)
            move_optimizer_state(optimizers)

    def _arrive(
        self,
        weight: StageWeight,
        optimizers: Sequence[Optimizer],
        data: Tensor,
        gradient: Any,
        states: list[Any],
    ) -> None:
        _fill(weight, data)
        weight.parameter.grad = gradient
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.state.pop(weight.parameter, None)
            if state is not None:
                optimizer.state[weight.parameter] = state

    def _empty(self, weight: StageWeight) -> None:
        parameter = weight.parameter
        parameter.data = torch.empty(0, dtype=weight.spec.dtype, device=weight.spec.home(self.group.device))
        parameter.__class__ = RemoteParameter
        parameter.remote_info = RemoteInfo(weight.name, torch.Size(weight.spec.shape), self)

    def agree_on_buffers(self) -> None:
        if self.buffers_agree:
            return
        buffers = dict(self.model.named_buffers())
        own = {name: b for name, b in buffers.items() if self.buffer_homes.get(name, 0) == self.group.rank}
        with _plainly():
            for rank, theirs in enumerate(self.group.all_gather_object(own)):
                for name, buffer in theirs.items() if rank != self.group.rank else ():
                    mine = buffers.get(name)
                    if mine is not None and mine.shape == buffer.shape and mine.is_contiguous():
                        mine.copy_(buffer)
                    else:
                        path, _, attribute = name.rpartition(".")
                        buffers_of(self.model.get_submodule(path))[attribute] = buffer
            if self.attribute_homes:
                self._agree_on_attributes()
        self.buffers_agree = True

    def _agree_on_attributes(self) -> None:
        """Such as a block's own step counter, which only the rank that runs the block has advanced."""
        modules = dict(self.model.named_modules())
        own = {
            (path, name): vars(modules[path])[name]
            for (path, name), home in self.attribute_homes.items()
            if home == self.group.rank and is_data(vars(modules[path]).get(name, NotImplemented))
        }
        for theirs in self.group.all_gather_object(own):
            for (path, name), value in theirs.items():
                vars(modules[path])[name] = value

    # Lending: all ranks run the same code, and each weight visits them all while it is used.

    @contextmanager
    def lending(self, *, copies: bool = False, keeps_for_backward: bool = False) -> Iterator[None]:
        """With `copies`, what is written to a weight is forgotten."""
        before = self.shows_shapes
        self._lends_copies, self._long_loans = copies, [] if keeps_for_backward else None
        self._take_back(self)
        self.is_lending = self.shows_shapes = True
        try:
            yield
        finally:
            self.is_lending, self.shows_shapes = False, before
            self._take_back(self._long_loans or ())
            with _plainly():
                for weight in self:
                    if weight.content is not None:
                        _fill(weight, weight.content)
                        weight.content = None
                    else:
                        weight.parameter.grad = None

    @contextmanager
    def lent(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        known = (
            self.by_id.get(id(parameter))
            for parameter in parameters
            if isinstance(parameter, RemoteParameter)
        )
        weights = [weight for weight in dict.fromkeys(known) if weight is not None]
        if not weights:
            yield
            return
        try:
            with _plainly():
                for weight in weights:
                    data = self.group.share(weight.content, weight.spec, weight.holders[0])
                    _fill(weight, data.clone() if self._lends_copies and data is weight.content else data)
            yield
        finally:
            if self._long_loans is not None and torch.is_grad_enabled():
                self._long_loans += weights
            else:
                self._take_back(weights)

    def _take_back(self, weights: Iterable[StageWeight]) -> None:
        with _plainly():
            for weight in weights:
                if isinstance(weight.parameter, RemoteParameter):
                    continue
                if not (self._lends_copies and self.is_lending):
                    weight.spec = Spec.of(weight.parameter)
                    if self.group.rank in weight.holders:
                        weight.content = weight.parameter.data
                self._empty(weight)

    # Making the model whole.

    def on_host(self, tensor: Tensor) -> Tensor:
        """Of a model that may not be whole on any rank, the copy is a mapped file that the system pages."""
        if not self.may_not_be_whole or tensor.dim() == 0 or not tensor.numel():
            return tensor.cpu()
        with tempfile.NamedTemporaryFile() as file:
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape).copy_(tensor)

    @contextmanager
    def whole_on_rank_0(self) -> Iterator[None]:
        self.agree_on_buffers()
        visitors = [weight for weight in self if 0 not in weight.holders]
        try:
            with _plainly():
                for weight in visitors:
                    if self.group.rank == weight.holders[0]:
                        self.group.send(weight.parameter.data, 0)
                    elif self.group.rank == 0:
                        _fill(weight, self.on_host(self.group.receive(weight.holders[0])))
            yield
        finally:
            with _plainly():
                for weight in visitors if self.group.rank == 0 else ():
                    self._empty(weight)

    def send_copies(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Each rank gets the weights that it names, on its host."""
        self.agree_on_buffers()
        group, copies = self.group, {}
        wanted = group.all_gather_object(set(names))
        with _plainly():
            for weight in self:
                for rank in (rank for rank in range(group.size) if weight.name in wanted[rank]):
                    if group.rank == weight.holders[0]:
                        group.send(weight.parameter.data, rank)
                    elif group.rank == rank:
                        copies[weight.name] = self.on_host(group.receive(weight.holders[0]))
        return copies

    def make_whole(self) -> None:
        """On every rank's host."""
        self.agree_on_buffers()
        with _plainly():
            for weight in self:
                holds = self.group.rank in weight.holders
                data = weight.parameter.data if holds else None
                if len(weight.holders) < self.group.size:
                    data = self.group.share(data, weight.spec, weight.holders[0])
                if holds:
                    _put_on(weight.parameter, CPU)
                else:
                    assert data is not None
                    _fill(weight, self.on_host(data))


@contextmanager
def _plainly() -> Iterator[None]:
    """Surrounds each `_fill` and `_empty`. A weight filled in inference mode could never be trained again."""
    with (
        no_torch_function(),
        no_dispatch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _fill(weight: StageWeight, data: Tensor) -> None:
    parameter = weight.parameter
    parameter.__class__ = weight.kind
    vars(parameter).pop("remote_info", None)
    parameter.data = data


def _put_on(parameter: nn.Parameter, device: torch.device) -> None:
    if parameter.device.type != device.type:
        gradient, parameter.grad = parameter.grad, None
        parameter.data = parameter.data.to(device)
        parameter.grad = None if gradient is None else gradient.to(device)
