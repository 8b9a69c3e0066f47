"""Tiles the loss in validation, test and predict too, where the logits are often the whole peak."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perfkit.core.modules import is_compiled
from perfkit.core.storages import distinct_storages
from perfkit.core.warn import WarnOnce
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.memory import MemoryMeter, bytes_by_device, state_tensors
from perfkit.memory.budget import Budget
from perfkit.memory.techniques.tiled_loss.contents import Tiling
from perfkit.memory.techniques.tiled_loss.projections import DeferredProjections, Site
from perfkit.trainer.packages import has_torch_profiler, lightning_classes
from perfkit.trainer.protocols import StepRunner
from perfkit.trainer.step_hooks import Order, Point, StepHooks

_WIDER = 8  # No feed-forward layer widens its rows so many times.
_COPIES = 4  # that a plain loss may hold at once


class TiledEvaluation:
    """Defers each product that may be logits and is too large for the room. No dry run is needed for that.

    It also measures each stage's first batch, and warns if that breaks the limit all the same.
    """

    def __init__(
        self, trainer: Any, budget: Budget, exact: bool, plan: Callable[[], MemoryPlan | None]
    ) -> None:
        self._trainer, self._budget, self._exact, self._plan = trainer, budget, exact, plan
        self._hooks, self._warn = StepHooks(trainer, Order.MEMORY), WarnOnce()
        self._room: float | None = None
        self._measured: set[object] = set()
        if not isinstance(trainer.strategy, StepRunner):
            self._hooks.on(Point.EVALUATION_STEP, self._step)
            self._hooks.on(Point.EVALUATION_END, self._end)

    def close(self) -> None:
        self._hooks.close()

    def _end(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._room = None
        return original(*args, **kwargs)

    def _begin(self) -> float:
        """Returns the bytes that the step may take."""
        trainer, budget, plan = self._trainer, self._budget, self._plan()
        module, device = trainer.lightning_module, str(trainer.strategy.root_device)
        is_whole = lightning_classes(trainer.strategy) & {"SingleDeviceStrategy", "DDPStrategy"}
        self._may_tile_products = bool(is_whole) and not self._exact
        self._known = plan.mix.tiled_loss.projections if plan and plan.mix.tiled_loss else []
        if is_compiled(module):
            return float("inf")
        if budget.least and plan is None:
            return 0
        if (limit := budget.max_bytes or (plan.peak_bytes if budget.least and plan else None)) is None:
            return usable_bytes(device, free_bytes(device))
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        return (
            limit
            - bytes_by_device(distinct_storages([*state_tensors(module, trainer.optimizers), *gradients]))[
                device
            ]
        )

    def _wants(self, site: Site, nbytes: int) -> bool | None:
        assert self._room is not None
        if _COPIES * nbytes <= self._room or not (site[1] > _WIDER * site[2] or site in self._known):
            return None
        return self._may_tile_products and 2 * nbytes > self._room

    def _step(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, limit = self._trainer, self._budget.max_bytes
        if self._room is None:
            self._room = self._begin()
        meter = None
        if (
            limit is not None
            and trainer.state.stage not in self._measured
            and not has_torch_profiler(trainer)
        ):
            self._measured.add(trainer.state.stage)
            meter = MemoryMeter(trainer.lightning_module, trainer.optimizers, batch)
            meter = meter if meter.start() else None
        try:
            if self._room == float("inf"):
                return original(batch, *args, **kwargs)
            with DeferredProjections(Tiling(self._exact), self._wants) as projections:
                result = original(batch, *args, **kwargs)
            projections.tiling.before_update()
            return result
        finally:
            peak = max(meter.stop_for_trace().reading().peak_bytes.values(), default=0) if meter else 0
            if limit is not None and peak > limit:
                self._warn(
                    f"An evaluation batch took {format_size(peak)}, which is over {self._budget}. Give its "
                    "loader a smaller batch_size.",
                    "over",
                )
