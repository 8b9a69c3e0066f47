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
from perfkit.core.rng import Randomness
from perfkit.core.weights import on_host
from perfkit.distributed.group import Group
from perfkit.distributed.process_groups import RankLost, is_lost_contact
from perfkit.distributed.skeleton import CPU
from perfkit.distributed.watchdog import Watchdog
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.microbatch.slicing import Splitter
from perfkit.patches import Patches
from perfkit.pipeline import checkpoints, request
from perfkit.pipeline.evaluation import Evaluation
from perfkit.pipeline.optimizer_trial import refuse_coupled_optimizers
from perfkit.pipeline.replicas.step_collectives import serve_collectives
from perfkit.pipeline.replicas.strategy import ReplicasMixin, read_replicas
from perfkit.pipeline.replicas.world import Replicas
from perfkit.pipeline.runtime import building
from perfkit.pipeline.session import Pipeline
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.step_updates import StepUpdates
from perfkit.pipeline.user_hooks import check_callbacks, serve_hooks
from perfkit.trainer.batches import step_arguments
from perfkit.trainer.packages import overrides
from perfkit.trainer.protocols import HasPlan, HasSettings, StepRunner, SupportsTuning, TunableStrategy
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.spawning import unshare_weights

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_CHILDRENS_LAST_WORDS_S = 2.0


class PipelineMixin(ReplicasMixin, StepRunner, HasPlan, HasSettings, SupportsTuning):
    """Trains one model in stages over the ranks, with no change to the model. It starts as DDP does.

    Args:
        split: "auto" to balance measured time within each rank's memory; the names of the modules that
            begin stages 1, 2 and so on; or a plan, its path or its `runs:/` URI.
        microbatches: Into how many parts each batch is divided. "auto" is the fastest count that fits, and
            that learns what one process would.
        replicas: How many copies of the pipeline share the ranks. They learn what DDP on that many would.
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble".
        split_batch: For a batch that cannot plainly be sliced: a function of the batch and `microbatches`
            that returns the list of its parts.
        timeout: How long a rank waits for another before it ends the job, in seconds or as a timedelta.
        process_group_backend: As for DDP. By default gloo on CPU, and NCCL on CUDA.
        start_method: As for DDP.
    """

    strategy_name = "pipeline"

    def __init__(
        self,
        split: request.SplitSource = "auto",
        *,
        microbatches: int | str = "auto",
        replicas: int = 1,
        schedule: str = "1f1b",
        split_batch: Splitter | None = None,
        timeout: float | timedelta = 1800.0,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        require("PipelineStrategy")
        self._request = request.read_request(split, microbatches, schedule, split_batch, timeout)
        self._replica_count = read_replicas(replicas)
        super().__init__(
            timeout=self._request.timeout,
            process_group_backend=process_group_backend,
            start_method=start_method,
        )
        self._plan = self._request.plan
        self._shared: SharedModel | None = None
        self.pipeline: Pipeline | None = None  # during a fit
        self.evaluation: Evaluation | None = None
        self._updates: StepUpdates | None = None
        self._resumed: checkpoints.SavedSplit | None = None
        self._batch_idx = 0
        self._watchdog: Watchdog | None = None
        self._until_the_end: ExitStack | None = None
        self._uninitialised: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        running = dict.fromkeys(
            ("_shared", "pipeline", "evaluation", "_updates", "_watchdog", "_until_the_end")
        )
        return super().__getstate__() | running | {"_plan": self.plan}

    @property
    def plan(self) -> PlacementPlan | None:
        """The split in force, or the last one."""
        return (self.pipeline and self.pipeline.current_plan) or self._plan

    @plan.setter
    def plan(self, plan: PlacementPlan | None) -> None:
        self._plan = plan

    @property
    def _active(self) -> SharedModel:
        assert self._shared is not None
        return self._shared

    @property
    def _training(self) -> Pipeline:
        assert self.pipeline is not None
        return self.pipeline

    def _run_settings(self) -> Mapping[str, object]:
        return {"request": self._request} | (
            {"replicas": self._replica_count} if self._replica_count > 1 else {}
        )

    def busy_ms(self) -> float | None:
        times = self.pipeline.last_step if self.pipeline else None
        return times.rank_ms[self._active.group.rank] if times else None

    def tunable(self) -> TunableStrategy:
        from perfkit.pipeline.tuning import TunablePipeline  # numba and SciPy are slow to import

        return TunablePipeline(self._training, self._copies.mesh.world)

    # Setting up.

    def setup_environment(self) -> None:
        check_callbacks(self.lightning_module and self.lightning_module.trainer)
        unshare_weights(self.lightning_module, self._start_method)
        # DDP seeds anew, so the loader would shuffle otherwise than in one process. A spawned rank needs it.
        is_like_one_process = self._start_method == "popen" and self._replica_count == 1
        with Randomness(self.root_device).forked() if is_like_one_process else ExitStack():
            super().setup_environment()
        replicas = Replicas(self._new_mesh())
        group = replicas.mesh.world
        name = group.broadcast(f"perfkit/{uuid.uuid4().hex}", 0)
        control = self._watch_ranks(f"{name}/control")
        self._shared, self._uninitialised, self._resumed = (
            SharedModel(self.lightning_module, replicas, control),
            [],
            None,
        )
        self._until_the_end = stack = ExitStack()
        stack.callback(self._stop_watching)
        if group.size > 1:
            self._watchdog = Watchdog(name, group.rank, self._end_children)
        self._begin_replicas(replicas, self._shared.trainer, stack)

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
        shared = self._active
        if building.has_meta_tensors(shared.module):
            shared.same_batch(None)
            self._uninitialised = building.leave_meta_device(shared.module, shared.weights)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        shared, module = self._active, self._active.module
        request.check_model(module)
        if trainer.state.fn == "fit":
            request.check_training(module)
        self._leave_meta_device()
        if self._uninitialised:
            raise PerfkitError(
                f"{self._uninitialised[0]} is on the meta device, and nothing gives it values. Give its "
                "module a reset_parameters method that does, build the model in configure_model, or load a "
                "checkpoint."
            )
        with shared.weights.lending() if shared.weights.may_not_be_whole else contextlib.nullcontext():
            self.precision_plugin.convert_module(module)
        is_fit, ranks = trainer.state.fn == "fit", shared.group.size
        if is_fit and self._layer_sync and self._replica_count > 1:
            self._layer_sync.apply(module)
        shared.prepare(self._request.named_modules(module), self._request.stages(ranks) if is_fit else ranks)
        self._copies.copy_first(shared.weights)
        self._sync_metrics(shared.on_close)
        RunLog(trainer)
        patches = Patches()
        shared.on_close(patches.undo)
        serve_hooks(shared, patches)
        serve_collectives(patches, self._copies, shared.weights)
        if is_fit:
            self.setup_optimizers(trainer)
            request.check_optimizers(self.optimizers)
            refuse_coupled_optimizers(shared)
            self.pipeline = Pipeline(shared, self._request, self._resumed, patches)
        self.evaluation, self._updates = Evaluation(shared, self._request), StepUpdates(shared)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        """Weights go to their devices with the first batch."""

    # Batches.

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        shared = self._shared
        if shared is None or shared.trainer.state.stage is None or not shared.glue:
            return super().batch_to_device(batch, device, dataloader_idx)
        shared.share_out()
        if self.evaluation is not None:
            self.evaluation.loader_index = dataloader_idx
        with ExitStack() as stack:
            if overrides(type(shared.module), "on_after_batch_transfer"):  # It may call a frozen encoder.
                stack.enter_context(shared.weights_on_loan())
            batch = super().batch_to_device(batch, device, dataloader_idx)
        return shared.same_batch(batch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._batch_idx = batch_idx
        if self._training.stages is None:
            assert self._updates is not None
            self._updates.plan(batch, step_arguments(self._active.module, batch_idx))
            self._training.plan(batch, batch_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        batch, *rest = *args, *kwargs.values()
        assert self._updates is not None
        with self._updates.around_batch(batch, tuple(rest)):
            return self._training.train(batch, tuple(rest), self._batch_idx)

    def backward(self, closure_loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A stage's backward comes through here too, as a function, so that a profiler charges it rightly."""
        return (
            closure_loss()
            if callable(closure_loss)
            else super().backward(closure_loss, optimizer, *args, **kwargs)
        )

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", super().validation_step, *args, *kwargs.values())

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", super().test_step, *args, *kwargs.values())

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", super().predict_step, *args, *kwargs.values())

    def _evaluate(self, name: str, whole: Any, *arguments: Any) -> Any:
        assert self.evaluation is not None
        is_split = self.pipeline is not None and self.pipeline.stages is not None
        return self.evaluation.run(name, lambda: whole(*arguments), arguments, is_split)

    # Checkpoints are those of the plain model.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._check_nothing_is_lost()
        shared = self._shared
        if shared is None or not shared.holds_parts:
            return super().lightning_module_state_dict()
        if shared.weights.is_lending:  # Each weight comes as it is read.
            return on_host(super().lightning_module_state_dict())
        shared.state_dicts.serve()
        with shared.state_dicts.off(), shared.weights.whole_on_rank_0():
            state = super().lightning_module_state_dict()
            return on_host(state) if self.is_global_zero else state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state = super().optimizer_state(optimizer)
        if self._is_alone:
            return state
        if self._shared is not None:
            return checkpoints.whole_state(state, self._shared.group, self._shared.weights.on_host)
        if not torch.distributed.is_initialized():
            return state
        group = Group(CPU, self._request.timeout)  # After fit, each rank still has only its part.
        with contextlib.closing(group):
            return checkpoints.whole_state(state, group, Tensor.cpu)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint | checkpoints.entry_for(self.plan), filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        shared = self._shared
        is_large = shared and (shared.weights.may_not_be_whole or building.has_meta_tensors(shared.module))
        mapped = is_large and checkpoints.mapped(checkpoint_path, self.checkpoint_io, *args, **kwargs)
        return mapped or super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if (shared := self._shared) is None:
            return super().load_model_state_dict(checkpoint, strict)
        self._leave_meta_device()
        self._uninitialised = [name for name in self._uninitialised if name not in checkpoint["state_dict"]]
        self._resumed = checkpoints.split_in(checkpoint)
        with shared.weights.shapes_shown():
            return super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        own = None if self._shared is None else self._shared.weights.own()
        checkpoints.load_own_state(self.optimizers, checkpoint["optimizer_states"], own)

    # A hook may wait here for a rank that first needs this one's weights.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._shared is not None:
            self._shared.state_dicts.serve()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._shared is not None:
            self._shared.state_dicts.serve()
        return super().broadcast(obj, src)

    # Ending.

    def _holds_parts(self) -> bool:
        return self.world_size > 1 and self._active.holds_parts

    def _end_groups(self) -> None:
        self._copies.mesh.close(after_failure=True)

    def _recover_weights(self, first_failed: int | None) -> bool:
        return not self._holds_parts() if first_failed is None else self._active.reconnect(self._new_mesh())

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        shared, is_lost = self._shared, is_lost_contact(exception)
        if shared is None or self._watchdog is None or not self._is_alone:
            return
        if is_lost:
            explained = exception if isinstance(exception, RankLost) else shared.group.lost(exception)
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
        self._plan, self.pipeline = self.plan, None
        self.evaluation = self._updates = None
        shared, self._shared = self._shared, None
        watchdog, self._watchdog = self._watchdog, None
        with self._until_the_end or ExitStack() as stack:
            self._until_the_end = None
            if watchdog is not None:
                stack.callback(watchdog.stop)
            if shared is not None:
                stack.callback(shared.replicas.mesh.close, after_failure=self._is_alone)
                shared.close(self._weights_are_lost)
        if self._replica_count == 1:
            self._layer_sync = None  # It was never applied: there is one copy of the model.
        super().teardown()
