"""`PipelineStrategy`, apart from the Lightning package that it serves."""

from __future__ import annotations

import contextlib
import logging
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.patches import Patches
from perfkit.runtime.pipeline import building
from perfkit.runtime.pipeline.microbatches import Splitter
from perfkit.runtime.pipeline.randomness import Randomness
from perfkit.runtime.pipeline.skeleton import CPU
from perfkit.runtime.pipeline.wire import Wire
from perfkit.runtime.process_groups import RankLost, is_lost_contact
from perfkit.training.strategies.lightning_classes import overrides
from perfkit.training.strategies.own_weights import unshare_weights
from perfkit.training.strategies.pipeline import checkpoints, request
from perfkit.training.strategies.pipeline.hooks import check_callbacks
from perfkit.training.strategies.pipeline.session import Pipeline
from perfkit.training.strategies.pipeline.watchdog import Watchdog
from perfkit.training.strategies.recovery import RecoveryMixin

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_CHILDRENS_LAST_WORDS_S = 2.0


class PipelineMixin(RecoveryMixin):
    """Trains one model in stages over the ranks, with no change to the model. It starts as DDP does.

    Args:
        split: "auto" to balance measured time within each rank's memory; the names of the modules that
            begin stages 1, 2 and so on; or a plan, its path or its `runs:/` URI.
        microbatches: Into how many parts each batch is divided.
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble".
        split_batch: For a batch that cannot plainly be sliced: a function of the batch and `microbatches`
            that returns the list of its parts.
        timeout: How long a rank waits for another before it ends the job, in seconds or as a timedelta.
        process_group_backend: As for DDP. By default gloo on CPU, and NCCL on CUDA.
        start_method: As for DDP.
    """

    strategy_name = "pipeline"
    ranks_share_batch = True

    def __init__(
        self,
        split: request.SplitSource = "auto",
        *,
        microbatches: int = 4,
        schedule: str = "1f1b",
        split_batch: Splitter | None = None,
        timeout: float | timedelta = 1800.0,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        require("PipelineStrategy")
        self._request = request.read_request(split, microbatches, schedule, split_batch, timeout)
        super().__init__(
            timeout=self._request.timeout,
            process_group_backend=process_group_backend,
            start_method=start_method,
        )
        self.plan: PlacementPlan | None = self._request.plan
        self.pipeline: Pipeline | None = None
        self._watchdog: Watchdog | None = None
        self._until_the_end: ExitStack | None = None
        self._uninitialised: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"pipeline": None, "_watchdog": None, "_until_the_end": None}

    @property
    def _active(self) -> Pipeline:
        assert self.pipeline is not None
        return self.pipeline

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    # Setting up.

    def setup_environment(self) -> None:
        check_callbacks(self.lightning_module and self.lightning_module.trainer)
        unshare_weights(self.lightning_module, self._start_method)
        # DDP seeds anew, so the loader would shuffle otherwise than in one process. A spawned rank needs it.
        with Randomness(self.root_device).forked() if self._start_method == "popen" else ExitStack():
            super().setup_environment()
        wire = Wire(self.root_device, self._request.timeout)
        name = wire.broadcast(f"perfkit/{uuid.uuid4().hex}", 0)
        control = self._watch_ranks(f"{name}/control")
        self.pipeline, self._uninitialised = Pipeline(self, self._request, wire, control), []
        self._until_the_end = stack = ExitStack()
        stack.callback(self._stop_watching)
        if wire.size > 1:
            self._watchdog = Watchdog(name, wire.rank, wire.size, self._end_children)
        # The sampler that Lightning would put in shuffles, whatever the user's loader does.
        connector = self.pipeline.trainer._accelerator_connector
        stack.callback(setattr, connector, "use_distributed_sampler", connector.use_distributed_sampler)
        connector.use_distributed_sampler = False
        patches, trainer = Patches(), self.pipeline.trainer
        stack.callback(patches.undo)
        loops = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop
        for loop in (*loops, trainer.validate_loop, trainer.test_loop):
            patches.wrap(loop._results, "log", _log_without_reducing)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Lightning would build the whole model on the root device, which may not hold it.
        with super().tensor_init_context(empty_init), CPU:
            yield

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        self._active.same_batch(None)  # for the same random state
        with building.shared_out(self._active.weights):
            yield

    def _leave_meta_device(self) -> None:
        pipeline = self._active
        if building.has_meta_tensors(pipeline.module):
            pipeline.same_batch(None)
            self._uninitialised = building.leave_meta_device(pipeline.module, pipeline.weights)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        pipeline, module = self._active, self._active.module
        request.check_model(module)
        if trainer.state.fn == "fit":
            request.check_training(module, self.precision_plugin.precision)
        self._leave_meta_device()
        if self._uninitialised:
            raise PerfkitError(
                f"{self._uninitialised[0]} is on the meta device, and nothing gives it values. Give its "
                "module a reset_parameters method that does, build the model in configure_model, or load a "
                "checkpoint."
            )
        with pipeline.weights.lending() if pipeline.weights.may_not_be_whole else contextlib.nullcontext():
            self.precision_plugin.convert_module(module)
        pipeline.prepare()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            request.check_optimizers(self.optimizers)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        """Weights go to their devices with the first batch."""

    # Batches.

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        pipeline = self.pipeline
        if pipeline is None or pipeline.trainer.state.stage is None or not hasattr(pipeline, "units"):
            return super().batch_to_device(batch, device, dataloader_idx)
        pipeline.share_out()
        with ExitStack() as stack:
            if overrides(type(pipeline.module), "on_after_batch_transfer"):  # It may call a frozen encoder.
                stack.enter_context(pipeline.weights_on_loan())
            batch = super().batch_to_device(batch, device, dataloader_idx)
        batch = pipeline.same_batch(batch)
        if pipeline.trainer.training and pipeline.split is None and batch is not None:
            pipeline.batch_idx = pipeline.trainer.fit_loop.epoch_loop.batch_idx + 1
            pipeline.module._current_fx_name, before = "training_step", pipeline.module._current_fx_name
            try:
                pipeline.split_for(batch)
            finally:
                pipeline.module._current_fx_name = before
        return batch

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._active.batch_idx = batch_idx

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._active.train(*args, *kwargs.values())

    def backward(self, closure_loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A stage's backward comes through here too, as a function, so that a profiler charges it rightly."""
        return (
            closure_loss()
            if callable(closure_loss)
            else super().backward(closure_loss, optimizer, *args, **kwargs)
        )

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.weights_on_loan():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.weights_on_loan():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.weights_on_loan():
            return super().predict_step(*args, **kwargs)

    # Checkpoints are those of the plain model.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._check_nothing_is_lost()
        pipeline = self.pipeline
        if pipeline is None or not pipeline.holds_parts:
            return super().lightning_module_state_dict()
        if pipeline.weights.is_lending:  # Each weight comes as it is read.
            return checkpoints.on_host(super().lightning_module_state_dict())
        pipeline.state_dicts.serve()
        with pipeline.state_dicts.off(), pipeline.weights.whole_on_rank_0():
            state = super().lightning_module_state_dict()
            return checkpoints.on_host(state) if self.is_global_zero else state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state = super().optimizer_state(optimizer)
        if self._is_alone:
            return state
        if self.pipeline is not None:
            return checkpoints.whole_state(state, self.pipeline.wire, self.pipeline.weights.on_host)
        if not torch.distributed.is_initialized():
            return state
        wire = Wire(CPU, self._request.timeout)  # After fit, each rank still has only its part.
        with contextlib.closing(wire):
            return checkpoints.whole_state(state, wire, Tensor.cpu)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint | checkpoints.note_of(self.plan), filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        pipeline = self.pipeline
        is_large = pipeline and (
            pipeline.weights.may_not_be_whole or building.has_meta_tensors(pipeline.module)
        )
        mapped = is_large and checkpoints.mapped(checkpoint_path, self.checkpoint_io, *args, **kwargs)
        return mapped or super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if (pipeline := self.pipeline) is None:
            return super().load_model_state_dict(checkpoint, strict)
        self._leave_meta_device()
        self._uninitialised = [name for name in self._uninitialised if name not in checkpoint["state_dict"]]
        pipeline.resumed_split = checkpoints.split_in(checkpoint)
        with pipeline.weights.shapes_shown():
            return super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        own = None if self.pipeline is None else self.pipeline.weights.own()
        checkpoints.load_own_state(self.optimizers, checkpoint["optimizer_states"], own)

    # A hook may wait here for a rank that first needs this one's weights.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.pipeline is not None:
            self.pipeline.state_dicts.serve()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.pipeline is not None:
            self.pipeline.state_dicts.serve()
        return super().broadcast(obj, src)

    # Ending.

    def _holds_parts(self) -> bool:
        return self.world_size > 1 and self._active.holds_parts

    def _end_groups(self) -> None:
        self._active.wire.close(after_failure=True)

    def _recover_weights(self, first_failed: int | None) -> bool:
        return not self._holds_parts() if first_failed is None else self._active.reconnect()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        pipeline, is_lost = self.pipeline, is_lost_contact(exception)
        if pipeline is None or self._watchdog is None or not self._is_alone:
            return
        if is_lost:
            explained = exception if isinstance(exception, RankLost) else pipeline.wire.lost(exception)
            logging.getLogger("perfkit").error("%s", explained)  # Lightning may kill this process any moment.
            if explained is not exception:
                exception.add_note(str(explained))
        self._watchdog.tell(exception)
        if is_lost:
            self._end_children()

    def _end_children(self) -> None:
        for child in getattr(self.launcher, "procs", ()):
            if isinstance(child, subprocess.Popen):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_CHILDRENS_LAST_WORDS_S / len(self.launcher.procs))  # type: ignore[union-attr]
                child.kill()

    def teardown(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        watchdog, self._watchdog = self._watchdog, None
        with self._until_the_end or ExitStack() as stack:
            self._until_the_end = None
            if watchdog is not None:
                stack.callback(watchdog.stop)
            if pipeline is not None:
                stack.callback(pipeline.wire.close, after_failure=self._is_alone)
                pipeline.close(self._weights_are_lost)
        self._layer_sync = None  # It was never applied: there is one copy of the model.
        super().teardown()


def _log_without_reducing(log: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks log the same values, so each is in sync as it is, and a sum over ranks would be wrong."""
    return log(*args, **kwargs | {"sync_dist": True, "sync_dist_fn": _as_it_is})


def _as_it_is(value: Any, *_: Any, **__: Any) -> Any:
    return value
