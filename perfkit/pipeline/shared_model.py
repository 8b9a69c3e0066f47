"""The user's model while its weights are shared out among the ranks of a pipeline."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from torch import nn

from perfkit._torch.modules import is_compiled
from perfkit.core.rng import Randomness
from perfkit.distributed.control_group import ControlGroup
from perfkit.distributed.group import Group
from perfkit.distributed.lost_weights import refuse_saving
from perfkit.distributed.mesh import Mesh
from perfkit.errors import PerfkitError
from perfkit.microbatch.events import ModelView
from perfkit.microbatch.units import Units, intercepted, is_metric
from perfkit.pipeline.replicas.world import Replicas
from perfkit.pipeline.request import compiled_whole
from perfkit.pipeline.runtime.remote_parameter import is_remote
from perfkit.pipeline.runtime.state_dicts import StateDicts
from perfkit.pipeline.runtime.weights import StageWeights


class SharedModel:
    """One model over all ranks, during one fit, validate, test or predict.

    It stays as it is until the first batch. Then its weights are shared out by size, and once it trains,
    by stage. When it is closed, every rank gets the whole model back.
    """

    def __init__(self, module: Any, replicas: Replicas, control: ControlGroup) -> None:
        self.replicas, group = replicas, replicas.mesh.row
        self.module, self.trainer, self.control = module, module.trainer, control
        self.weights, self.randomness = StageWeights(module, group), Randomness(group.device)
        self.state_dicts = StateDicts(self.weights, control, lambda: self.holds_parts)
        self.step: Callable[..., Any] = lambda *args: module.training_step(*args)  # or an evaluation step
        self.filter: Callable[..., Any] | None = None  # as in `ModelView`
        self._units: Units | None = None  # until `prepare`
        self._is_shared_out = False
        self._until_closed = ExitStack()
        self._until_closed.callback(self.state_dicts.close)

    @property
    def group(self) -> Group:
        return self.weights.group

    @property
    def holds_parts(self) -> bool:
        return self._is_shared_out or self.weights.may_not_be_whole

    def prepare(self, named: Mapping[str, nn.Module], stages: int) -> None:
        """Call it once the model is built. Stages must be able to begin at the `named` modules."""
        self.weights.take_stock()
        self._units = Units(self.module, set(named.values()), stages)
        for name, glue in self.glue.items():
            if is_compiled(glue):
                raise compiled_whole(name or type(self.module).__name__)
        self.state_dicts.add_hooks()
        for metric in filter(is_metric, self.module.modules()):  # Each rank's is complete, so none may sync.
            if hasattr(metric, "distributed_available_fn") and self.replicas.count == 1:
                before = metric.distributed_available_fn
                self._until_closed.callback(setattr, metric, "distributed_available_fn", before)
                metric.distributed_available_fn = bool

    @property
    def units(self) -> dict[str, nn.Module]:
        return {} if self._units is None else self._units.by_name

    @property
    def glue(self) -> dict[str, nn.Module]:
        return {} if self._units is None else self._units.glue

    def open_unit(self, name: str) -> bool:
        return self._units is not None and self._units.open(name)

    def close_units(self) -> None:
        if self._units is not None:
            self._units.close()

    def share_out(self) -> None:
        """Gives each rank an equal share of the bytes, as long as nothing is known of the training step."""
        if self._is_shared_out:
            return
        self.weights.take_stock()
        weights, ranks = list(self.weights), self.group.size
        ends = list(accumulate(weight.nbytes for weight in weights))
        holders = {
            w.name: w.holders
            if self.weights.may_not_be_whole
            else (int((end - w.nbytes / 2) * ranks / (ends[-1] + 1)),)
            for w, end in zip(weights, ends, strict=True)
        }
        self._is_shared_out = True
        self.weights.move(holders, self.trainer.optimizers if self.trainer.state.fn == "fit" else [])
        self.weights.shows_shapes = False
        self.module.to(self.group.device)

    def same_batch(self, batch: Any) -> Any:
        """Returns rank 0's batch, and takes its random state, so that all ranks draw the same numbers."""
        if self.group.size == 1:
            return batch
        try:
            batch, states = self.group.broadcast((batch, self.randomness.of_all()), 0)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PerfkitError(
                f"The batch cannot be sent to the other stages ({error}). Make it of tensors, containers and "
                "classes that a module defines at its top level."
            ) from error
        self.randomness.set_all(states)
        return batch

    def view(self) -> ModelView:
        parameters = {weight.name: weight.parameter for weight in self.weights}
        return ModelView.of(
            self.module, self.units, parameters, self.group.device, self.randomness, self.filter
        )

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Surrounds each call of `training_step`."""
        self.weights.is_in_step = True
        try:
            with (
                self.weights.shapes_shown(),
                self.trainer.precision_plugin.train_step_context(),
                self.replicas.as_world(),
            ):
                yield
        finally:
            self.weights.is_in_step = False

    @contextmanager
    def weights_on_loan(self) -> Iterator[None]:
        """Broadcasts each weight as it is used, for code that every rank runs whole, such as `generate`."""
        self.share_out()
        if self.group.size == 1:
            yield
            return

        def call_unit(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with self.weights.lent(self.units[name].parameters()):
                return call(*args, **kwargs)

        self.weights.agree_on_buffers()
        with self.weights.lending(keeps_for_backward=True), intercepted(self.units, call_unit):
            yield

    def reconnect(self, mesh: Mesh) -> bool:
        """Takes new groups after a failure. False if that failure cut a move of the weights short."""
        self.replicas.reconnect(mesh)
        self.weights.group = mesh.row
        own = self._is_shared_out, [weight.holders for weight in self.weights]
        shared_out, holders = zip(*mesh.world.all_gather_object(own), strict=True)
        self._is_shared_out, self.weights.buffers_agree = any(shared_out), False
        return all(theirs == holders[0] for theirs in holders)

    def on_close(self, action: Callable[[], None]) -> None:
        """`action` runs before the model is made whole."""
        self._until_closed.callback(action)

    def close(self, is_lost: bool) -> None:
        self._until_closed.close()
        try:
            if self.holds_parts and not is_lost:
                self.weights.make_whole()
        finally:
            self.weights.is_open = False
            refuse_saving(self.module, is_remote)
