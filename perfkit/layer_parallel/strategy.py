"""`LayerParallelStrategy`, apart from the Lightning package that it serves."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from perfkit._torch.distributed import sync_module_states, verify_parameter_shapes, world_timeout
from perfkit._torch.features import require
from perfkit.core.modules import has_lazy_layers, is_compiled
from perfkit.core.trees import shapes_in
from perfkit.core.warn import warn
from perfkit.distributed.group import Group
from perfkit.distributed.skeleton import CPU
from perfkit.errors import PerfkitError
from perfkit.formats.names import lineage
from perfkit.formats.parallel_plan import SPLITS, By, ParallelPlan, PlannedLayer
from perfkit.layer_parallel.plan_log import log_plan, predicted_metrics
from perfkit.layer_parallel.runtime.choices import SplitChoices
from perfkit.layer_parallel.runtime.gradients import BUCKET_BYTES
from perfkit.layer_parallel.runtime.split_model import SplitModel
from perfkit.layer_parallel.runtime.weights import why_not_sharded
from perfkit.patches import Patches
from perfkit.plans import resolve_plan
from perfkit.trainer.clipping import use_total_norm
from perfkit.trainer.protocols import HasPlan, HasSettings, memory_policy
from perfkit.trainer.pruning import keep_rewinds_plain
from perfkit.trainer.recovery import RecoveryMixin
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.saved_plans import read_plan, unless_unreadable
from perfkit.trainer.spawning import unshare_weights
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

CHECKPOINT_KEY = "perfkit_parallel_plan"
# LightningCLI tries these in order, and would make a path of anything.
PlanSource = str | Mapping[str, str] | ParallelPlan | os.PathLike[str]


class LayerParallelMixin(RecoveryMixin, HasPlan, HasSettings):
    """Trains as DDP does, but splits each layer its own way over the ranks, with no change to the model.

    Args:
        plan: "auto" to measure the model and the ranks, and search; a mapping from module name to
            "sample", "filter", "channel", "height", "width" or "single"; or a plan, its path or its
            `runs:/` URI. A module that a mapping omits keeps the layout of its input.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.
    """

    strategy_name = "layer_parallel"
    plan: ParallelPlan | None = None

    def __init__(
        self,
        plan: PlanSource = "auto",
        *,
        process_group_backend: str | None = None,
        timeout: timedelta = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        require("LayerParallelStrategy")
        self._request = _read_request(plan)
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self.plan = self._request if isinstance(self._request, ParallelPlan) else None
        self._resumed: ParallelPlan | None = None
        self._split: SplitModel | None = None
        self._group: Group | None = None
        self._until_teardown = ExitStack()
        self._log: RunLog | None = None
        self._must_search = self._plan_is_logged = False

    def __getstate__(self) -> dict[str, Any]:
        of_this_fit = {"_split": None, "_group": None, "_log": None, "_until_teardown": ExitStack()}
        return super().__getstate__() | of_this_fit

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _run_settings(self) -> Mapping[str, object]:
        return {"request": self._request}

    def setup_distributed(self) -> None:
        unshare_weights(self.lightning_module, self._start_method)
        super().setup_distributed()
        self._resumed = None
        self._group = Group(self.root_device, world_timeout())
        self._watch_ranks(self._group.broadcast(f"perfkit/{uuid.uuid4().hex}", 0))

    def setup(self, trainer: Trainer) -> None:
        self._layer_sync = None  # Statistics are shared anyway, and also on a CPU.
        super().setup(trainer)

    def configure_ddp(self) -> None:
        """Sets up the split model, for `fit` alone. Other stages run the whole model on each rank."""
        model, trainer, group = self._module, self._module.trainer, self._group
        assert group is not None
        _check_trainable(trainer)
        choices = self._first_choices()
        all_ranks = group.form_group(range(group.size), "weights")
        verify_parameter_shapes(all_ranks, list(model.parameters()))
        sync_module_states(model, all_ranks, BUCKET_BYTES, 0, ())
        self._split = SplitModel(group, model, lambda: self.optimizers, self._whole_weights_reason())
        self._split.choices = choices
        self._log, self._plan_is_logged = RunLog(trainer), False
        patches = Patches()
        self._until_teardown.callback(patches.undo)
        keep_rewinds_plain(trainer, self.root_device, patches)
        hooks = self._until_teardown.enter_context(StepHooks(trainer, Order.STRATEGY))
        # Callbacks' hooks come before a strategy's, and should find whole weights.
        hooks.on(Point.EPOCH_END, self._with_whole_weights)
        hooks.on(Point.VALIDATION, self._with_whole_weights)
        hooks.on(Point.CLIP_BY_NORM, self._clip)
        hooks.on(Point.CLIP_BY_VALUE, self._clip)

    def _first_choices(self) -> SplitChoices:
        request, model, world = self._request, self._module, self.world_size
        self.plan, self._must_search = None, False
        if isinstance(request, dict):
            return SplitChoices.from_mapping(request, model, world)
        if plan := request or self._resumed:
            try:
                choices, self.plan = SplitChoices.from_plan(plan, model, world), plan
                return choices
            except PerfkitError:
                if request:  # A checkpoint's plan may be for another number of ranks.
                    raise
        self._must_search = True
        return SplitChoices()

    def _whole_weights_reason(self) -> str | None:
        if getattr(self.precision_plugin, "scaler", None) is None:
            return None
        return '"16-mixed" has a loss scaler, which must see whole gradients ("bf16-mixed" has none)'

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._must_search and self._split is not None and self._group is not None:
            from perfkit.layer_parallel.auto_plan import find_plan  # slow to import

            self._must_search = False
            whole_weights_reason = self._whole_weights_reason() or why_not_sharded(self.optimizers)
            self.plan = find_plan(self._group, self._module.trainer, batch, batch_idx, whole_weights_reason)
            if self.plan is not None:
                self._split.choices = SplitChoices.from_plan(self.plan, self._module, self.world_size)
                if self.is_global_zero:
                    logging.getLogger("perfkit").info("%s", self.plan)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._split is not None
        with self._split.step():
            output = super().training_step(*args, **kwargs)
        if not self._plan_is_logged:
            self._plan_is_logged = True
            self.plan = self.plan or self._plan_that_ran(self._split, args[:1])
            if self._log is not None:
                if metrics := predicted_metrics(self.plan):
                    self._log.log_metrics(metrics)
                log_plan(self._log, self.plan)
        return output

    def _plan_that_ran(self, split: SplitModel, batch: Any) -> ParallelPlan:
        """Returns the splits of the step that just ran, and warns of named modules that had none."""
        data_parallel = split.data_parallel
        acted = {name for key, ran in split.ran.items() if ran != data_parallel for name in lineage(key[0])}
        named = split.choices.modules.keys() - split.choices.layout_preserving.keys()
        if idle := sorted(name for name in named - acted if split.choices.modules[name] != data_parallel):
            warn(
                f"The first step split nothing in {', '.join(map(repr, idle))}, so each rank runs it on its "
                "own samples. It was not called, ran under no_grad, torch.func or torch.utils.checkpoint, "
                "or has no convolution, linear layer or pooling that takes such a split."
            )
        return ParallelPlan(
            model=type(self._module).__name__,
            input_shapes=[[size * self.world_size for size in s[:1]] + s[1:] for s in shapes_in(batch)],
            devices=self.world_size,
            layers=[
                PlannedLayer(module=module, op=op, call=call, split=ran)  # type: ignore[arg-type]
                for (module, op, call), ran in split.ran.items()
            ],
        )

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._split.backward() if self._split else nullcontext():
            return super().backward(*args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self._split is not None
        split, before = self._split, self._split.averages_gradients
        split.averages_gradients = False
        try:
            yield
        finally:
            split.averages_gradients = before

    def _clip(self, clip: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Clips each rank's shards where they are, by the whole model's norm."""
        with ExitStack() as stack:
            if self._split is not None and self._split.weights.shards:
                patches = Patches()
                stack.callback(patches.undo)
                use_total_norm(patches, self._split.weights.total_norm)
                stack.enter_context(self._split.weights.unguarded())
            clip(*args, **kwargs)

    def _with_whole_weights(self, action: Callable[..., Any], *args: Any) -> Any:
        if self._split is not None:
            self._wait_for_ranks()
            self._split.weights.join_all()
        return action(*args)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._check_nothing_is_lost()
        return self._with_whole_weights(super().lightning_module_state_dict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return self._with_whole_weights(super().optimizer_state, optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._with_whole_weights(super().load_model_state_dict, checkpoint, strict)
        if self._request is None and CHECKPOINT_KEY in checkpoint:
            with unless_unreadable("LayerParallelStrategy"):
                self._resumed = read_plan(ParallelPlan, checkpoint[CHECKPOINT_KEY])

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        stored = {} if self.plan is None else {CHECKPOINT_KEY: self.plan.to_json()}
        super().save_checkpoint(checkpoint | stored, filepath, storage_options)

    def _holds_parts(self) -> bool:
        return self._split is not None and bool(self._split.weights.shards)

    def _end_groups(self) -> None:
        if self._group is not None:
            self._group.close(after_failure=True)

    def _recover_weights(self, first_failed: int | None) -> bool:
        if self._split is None:
            return True
        with ExitStack() as stack:
            survivors = None
            if first_failed is not None:
                with suppress(RuntimeError):  # A rank may die meanwhile.
                    survivors = stack.enter_context(closing(Group(CPU, world_timeout())))
            return self._split.recover(survivors, first_failed)

    def teardown(self) -> None:
        split, group, has_shards = self._split, self._group, self._holds_parts()
        self._split = self._group = self._log = None
        self._until_teardown.close()
        self._stop_watching()
        if split is not None:
            split.weights.release()
        if group is not None:
            if has_shards:
                group.barrier()
            group.close()
        super().teardown()


def _read_request(plan: PlanSource) -> dict[str, By] | ParallelPlan | None:
    """Returns the mapping or the plan that the user gave, or None for "auto"."""
    if isinstance(plan, str) and plan.strip().lower() == "auto":
        return None
    if isinstance(plan, Mapping):
        return {_read_name(name): _read_split(name, word) for name, word in plan.items()}
    if isinstance(plan, str) and plan.strip().lower() in SPLITS:
        raise PerfkitError(f'plan={plan!r} names no module. For the whole model, give plan={{"": {plan!r}}}.')
    if not isinstance(plan, str | os.PathLike) and not hasattr(plan, "format"):
        raise PerfkitError(
            f'plan={plan!r:.80} is not a plan. Give "auto", a plan or its path, or a mapping such as '
            '{"classifier.0": "filter"}.'
        )
    return resolve_plan(plan, ParallelPlan)


def _read_name(name: Any) -> str:
    if not isinstance(name, str) and type(name) is not int:  # YAML reads a Sequential's child as a number.
        raise PerfkitError(f"plan: {name!r:.60} is not a module's name. Give names as in named_modules().")
    return str(name).strip()


def _read_split(name: Any, word: Any) -> By:
    for split in SPLITS:
        if isinstance(word, str) and word.strip().lower() == split:
            return split
    raise PerfkitError(f"plan[{name!r}] is {word!r:.60}. Give one of {', '.join(map(repr, SPLITS))}.")


def _check_trainable(trainer: Trainer) -> None:
    """Refuses a model or a callback that cannot train under splits."""
    model = trainer.lightning_module
    if policy := memory_policy(trainer):
        raise PerfkitError(
            f"{type(policy).__name__} does not work with LayerParallelStrategy, because each rank runs "
            'different ops. Remove the callback, or use it with strategy="ddp".'
        )
    if is_compiled(model):
        raise PerfkitError(
            "LayerParallelStrategy cannot split a model under torch.compile. Give it the uncompiled model."
        )
    if has_lazy_layers(model):
        name = [name for name, module in model.named_modules() if has_lazy_layers(module)][-1]
        raise PerfkitError(
            f"The module {name!r} is lazy, so its weights have no shape yet. Run one batch through the model "
            "before fit."
        )
    for name, module in model.named_modules():
        if getattr(module, "original_name", "").startswith("BatchNorm"):
            raise PerfkitError(
                f"{name!r} is a BatchNorm in TorchScript, where LayerParallelStrategy cannot give it the "
                "whole batch's statistics. Use the module as it was before scripting."
            )
