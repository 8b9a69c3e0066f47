"""`LayerParallelStrategy`, apart from the Lightning package that it serves."""

from __future__ import annotations

import logging
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from perfkit._torch.distributed import sync_module_states, verify_parameter_shapes
from perfkit._torch.features import require
from perfkit.core.trees import shapes_in
from perfkit.distributed.groups import end_groups_after_failure, everyone
from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.files import parse_json
from perfkit.formats.names import lineage
from perfkit.formats.parallel_plan import ParallelPlan, PlannedLayer
from perfkit.layer_parallel.plan_log import log_plan
from perfkit.layer_parallel.request import PlanSource, check_trainable, read_request
from perfkit.layer_parallel.runtime.choices import Choices
from perfkit.layer_parallel.runtime.gradients import BUCKET_BYTES
from perfkit.layer_parallel.runtime.rank_sync import from_everyone
from perfkit.layer_parallel.runtime.split_model import SplitModel
from perfkit.layer_parallel.runtime.weights import why_not_cut
from perfkit.patches import Patches
from perfkit.trainer.own_weights import unshare_weights
from perfkit.trainer.protocols import HasPlan, HasSettings
from perfkit.trainer.pruning import keep_rewinds_plain
from perfkit.trainer.recovery import RecoveryMixin
from perfkit.trainer.run_log import RunLog

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

CHECKPOINT_KEY = "perfkit_parallel_plan"


def _plan_in(text: str, source: str) -> ParallelPlan:
    return ParallelPlan.from_data(parse_json(text.encode(), source), source)


class LayerParallelMixin(RecoveryMixin, HasPlan, HasSettings):
    """Trains as DDP does, but splits each layer its own way over the ranks, with no change to the model.

    Args:
        plan: "auto" to measure the model and the ranks, and search; a mapping from module name to
            "sample", "filter", "channel", "height", "width" or "single"; or a plan, its path or its
            `runs:/` URI. A module that a mapping omits follows its input.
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
        self._request = read_request(plan)
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self.plan = self._request if isinstance(self._request, ParallelPlan) else None
        self._resumed: ParallelPlan | None = None
        self._split: SplitModel | None = None
        self._patches = Patches()
        self._log: RunLog | None = None
        self._must_search = self._plan_is_logged = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_split": None, "_patches": Patches(), "_log": None}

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
        self._watch_ranks(from_everyone(f"perfkit/{uuid.uuid4().hex}")[0])

    def setup(self, trainer: Trainer) -> None:
        self._layer_sync = None  # Statistics are shared anyway, and also on a CPU.
        super().setup(trainer)

    def configure_ddp(self) -> None:
        """Called for `fit` alone. Other stages run the whole model on each rank."""
        model, trainer = self._module, self._module.trainer
        check_trainable(trainer)
        choices = self._first_choices()
        verify_parameter_shapes(everyone("weights"), list(model.parameters()))
        sync_module_states(model, everyone("weights"), BUCKET_BYTES, 0, ())
        self._split = SplitModel(model, lambda: self.optimizers, self._obstacle())
        self._split.choices = choices
        self._log, self._plan_is_logged = RunLog(trainer), False
        keep_rewinds_plain(trainer, self.root_device, self._patches)
        # Callbacks' hooks come before a strategy's, and should find whole weights.
        self._patches.wrap(trainer.fit_loop, "on_advance_end", self._with_whole_weights)
        self._patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._with_whole_weights)
        self._patches.wrap(self.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)
        self._patches.wrap(self.precision_plugin, "clip_grad_by_value", self._clip_by_value)

    def _first_choices(self) -> Choices:
        request, model, world = self._request, self._module, self.world_size
        self.plan, self._must_search = None, False
        if isinstance(request, dict):
            return Choices.from_mapping(request, model, world)
        if plan := request or self._resumed:
            try:
                choices, self.plan = Choices.from_plan(plan, model, world), plan
                return choices
            except PerfkitError:
                if request:  # A checkpoint's plan may be for another number of ranks.
                    raise
        self._must_search = True
        return Choices()

    def _obstacle(self) -> str | None:
        if getattr(self.precision_plugin, "scaler", None) is None:
            return None
        return '"16-mixed" must see the same overflows on all ranks ("bf16-mixed" need not)'

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._must_search and self._split is not None:
            from perfkit.layer_parallel.auto_plan import find_plan  # slow to import

            self._must_search = False
            obstacle = self._obstacle() or why_not_cut(self.optimizers)
            self.plan = find_plan(self._module.trainer, batch, batch_idx, obstacle)
            if self.plan is not None:
                self._split.choices = Choices.from_plan(self.plan, self._module, self.world_size)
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
                log_plan(self._log, self.plan)
        return output

    def _plan_that_ran(self, split: SplitModel, batch: Any) -> ParallelPlan:
        home = split.home
        acted = {name for key, ran in split.ran.items() if ran != home for name in lineage(key[0])}
        named = split.choices.modules.keys() - split.choices.followers.keys()
        if idle := sorted(name for name in named - acted if split.choices.modules[name] != home):
            warnings.warn(
                f"The first step split nothing in {', '.join(map(repr, idle))}, so each rank runs it on its "
                "own samples. It was not called, ran under no_grad, torch.func or torch.utils.checkpoint, "
                "or has no convolution, linear layer or pooling that takes such a split.",
                PerfkitWarning,
                stacklevel=2,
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

    def _clip_by_norm(self, original: Callable[..., None], optimizer: Optimizer, clip_val: float) -> None:
        if self._split is None or not self._split.weights.shards:
            return original(optimizer, clip_val)
        return self._split.weights.clip_by_norm(self.precision_plugin.main_params(optimizer), clip_val)

    def _clip_by_value(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._split.weights.unguarded() if self._split else nullcontext():
            original(*args, **kwargs)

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
        if self._request is None and isinstance(stored := checkpoint.get(CHECKPOINT_KEY), str):
            self._resumed = _plan_in(stored, "The checkpoint's plan")

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        stored = {} if self.plan is None else {CHECKPOINT_KEY: self.plan.to_json()}
        super().save_checkpoint(checkpoint | stored, filepath, storage_options)

    def _holds_parts(self) -> bool:
        return self._split is not None and bool(self._split.weights.shards)

    def _end_groups(self) -> None:
        end_groups_after_failure()

    def _recover_weights(self, first_failed: int | None) -> bool:
        return self._split is None or self._split.recover(first_failed)

    def teardown(self) -> None:
        split, self._split, self._log = self._split, None, None
        self._patches.undo()
        self._stop_watching()
        if split is not None:
            split.weights.release()
        super().teardown()
