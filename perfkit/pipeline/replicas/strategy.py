"""The part of `PipelineStrategy` that shows Lightning and the user's code replicas in place of ranks."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from perfkit.core.warn import warn
from perfkit.distributed.control_group import ControlGroup
from perfkit.distributed.mesh import Mesh
from perfkit.errors import PerfkitError
from perfkit.microbatch.units import is_metric
from perfkit.pipeline.data.loaders import Loaders
from perfkit.pipeline.replicas.world import MetricGather, Replicas
from perfkit.trainer.recovery import RecoveryMixin
from perfkit.trainer.step_hooks import Order, Point, StepHooks

# Code here may divide data or files by rank, so it sees the ranks. Any other use of their number is suspect.
_SEES_RANKS = ("setup", "configure_model", "on_fit_start", "on_train_start", "train_dataloader")


def read_replicas(replicas: Any) -> int:
    if type(replicas) is not int or replicas < 1:
        raise PerfkitError(f"replicas={replicas!r:.60} is not a count. Give a whole number from 1.")
    return replicas


class ReplicasMixin(RecoveryMixin):
    """Makes the replicas look like DDP's ranks: to samplers, `sync_dist`, metrics and the step."""

    _replica_count = 1
    _replicas: Replicas | None = None  # while the trainer runs
    _loaders: Loaders | None = None
    _evaluated: int | None = None  # the loader of the last batch

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": None, "_loaders": None}

    @property
    def _copies(self) -> Replicas:
        assert self._replicas is not None
        return self._replicas

    @property
    def device_mesh(self) -> DeviceMesh | None:
        """The ranks by "replica" and "stage", while the trainer runs."""
        return None if self._replicas is None else self._replicas.mesh.as_device_mesh()

    @property
    def world_size(self) -> int:
        replicas = self._replicas
        return replicas.count if replicas and replicas.are_the_world else super().world_size

    @property
    def global_rank(self) -> int:
        replicas = self._replicas
        return replicas.index if replicas and replicas.are_the_world else super().global_rank

    @property
    def is_global_zero(self) -> bool:
        return super().global_rank == 0  # Only one process may write files.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._replica_count, "rank": super().global_rank // self.ranks_per_batch()}

    def ranks_per_batch(self) -> int:
        return max(1, super().world_size // self._replica_count)

    def _new_mesh(self) -> Mesh:
        ranks, count = super().world_size, self._replica_count
        if ranks % count:
            choices = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
            raise PerfkitError(f"replicas={count} cannot share {ranks} ranks equally. Give one of {choices}.")
        assert self._timeout is not None
        return Mesh(self.root_device, self._timeout, count)

    def _begin_replicas(self, replicas: Replicas, trainer: Any, until_the_end: ExitStack) -> None:
        connector = trainer._accelerator_connector
        self._replicas = MetricGather.replicas = replicas
        is_unified = type(connector).__module__.startswith("lightning.")
        seeds = import_module(f"lightning{'.' if is_unified else '_'}fabric.utilities.seed")
        divides, seed_worker = connector.use_distributed_sampler, seeds.pl_worker_init_function
        self._loaders = Loaders(replicas, divides, seed_worker, until_the_end)
        until_the_end.callback(self._end_replicas)
        # The sampler that Lightning would put in shuffles, whatever the user's loader does.
        if replicas.count == 1:
            until_the_end.callback(setattr, connector, "use_distributed_sampler", divides)
            connector.use_distributed_sampler = False
        hooks = until_the_end.enter_context(StepHooks(trainer, Order.STRATEGY))
        hooks.on(Point.LOG, self._log_over_replicas)
        hooks.on(Point.EVALUATION_LOG, self._log_over_replicas)

    def _watch_ranks(self, name: str) -> ControlGroup:
        assert self.lightning_module is not None
        # These come first, and so lie inside the signals' hooks, which wait for ranks with more batches.
        hooks, self._evaluated = StepHooks(self.lightning_module.trainer, Order.STRATEGY), None
        if self._replica_count > 1:
            hooks.on(Point.EVALUATION_STEP, self._note_loader)
            hooks.on(Point.LOADER_END, self._refuse_idle_replica)
        control = super()._watch_ranks(name)
        assert self._watching is not None
        self._watching.callback(hooks.close)
        return control

    def _note_loader(self, step: Callable[..., Any], batch: Any, index: int, loader: int, *rest: Any) -> Any:
        self._evaluated = loader
        return step(batch, index, loader, *rest)

    def _refuse_idle_replica(self, end: Callable[[], None]) -> None:
        evaluated, self._evaluated = self._evaluated, None
        if len(set(self._copies.column.all_gather_object(evaluated))) > 1:
            raise PerfkitError(
                "One replica got no batch from a loader that gave the others some, so it logged nothing, and "
                "they would wait for its metrics. Give every replica's ranks at least one batch to evaluate."
            )
        end()

    def _end_replicas(self) -> None:
        self._replicas = MetricGather.replicas = self._loaders = None

    def _sync_metrics(self, on_close: Callable[[Callable[[], None]], None]) -> None:
        """A replica's ranks have equal metrics, so each may sync only with other replicas."""
        assert self.lightning_module is not None
        metrics: list[Any] = list(filter(is_metric, self.lightning_module.modules()))
        for metric in metrics:
            if hasattr(metric, "dist_sync_fn"):
                before = metric.dist_sync_fn
                on_close(functools.partial(setattr, metric, "dist_sync_fn", before))
                metric.dist_sync_fn = MetricGather(before)

    def _log_over_replicas(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._replica_count == 1:  # Each value is in sync as it is, so Lightning need not advise it.
            kwargs["sync_dist"] = True
        log(*args, **kwargs | {"sync_dist_fn": self._reduce_over_replicas})

    def _reduce_over_replicas(self, value: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._replica_count == 1 or self._replicas is None or self._is_alone:
            return value
        mesh = self._replicas.mesh
        with mesh.column.talking():
            is_world = group is None or group is mesh.for_user or group.size() == mesh.world.size
            return self.reduce(value, mesh.column.tensors if is_world else group, reduce_op)

    def process_dataloader(self, dataloader: object) -> object:
        if self._loaders is None or self.lightning_module is None:
            return dataloader
        trainer: Any = self.lightning_module.trainer
        loader = self._loaders.prepare(dataloader, is_training=trainer.training)
        if trainer.training and self.is_global_zero and self._loaders.is_undivided(loader):
            self._warn_of_counted_ranks(trainer)
        return loader

    def _warn_of_counted_ranks(self, trainer: Any) -> None:
        for owner in (trainer.lightning_module, trainer.datamodule) if self.ranks_per_batch() > 1 else ():
            for hook in _SEES_RANKS:
                code = getattr(getattr(owner, hook, None), "__code__", None)
                if isinstance(code, types.CodeType) and {"world_size", "get_world_size"} & set(code.co_names):
                    return warn(
                        f"{type(owner).__name__}.{hook} reads the world size, which there counts all "
                        f"{self.world_size} ranks, though {self.ranks_per_batch()} work on each batch. To "
                        "scale a batch size or a learning rate, use "
                        "trainer.strategy.device_mesh['replica'].size()."
                    )

    def setup_optimizers(self, trainer: Any) -> None:
        """A learning rate that grows with the world size grows with the replicas."""

        def among_ranks(setup_data: Callable[[], None]) -> None:  # for `estimated_stepping_batches`
            with self._copies.as_world(False):
                setup_data()

        with StepHooks(trainer, Order.STRATEGY) as hooks, self._copies.as_world():
            hooks.on(Point.TRAINING_DATA, among_ranks)
            super().setup_optimizers(trainer)

    def on_validation_start(self) -> None:
        if self._replicas is not None and self.lightning_module is not None:
            self._replicas.renew_buffers(self.lightning_module, again=False)
        super().on_validation_start()
