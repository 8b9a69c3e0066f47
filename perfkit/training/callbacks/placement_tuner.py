"""Tries placements on real training steps, and keeps the fastest."""

from __future__ import annotations

import inspect
import warnings
import weakref
from numbers import Integral
from typing import TYPE_CHECKING, Any

from perfkit._torch.features import require
from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.files import parse_json
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import TuningState
from perfkit.training.run_keeper import LightCallback
from perfkit.training.run_log import RunLog
from perfkit.training.spawned import ReturnsResults
from perfkit.training.tuning.ground import Ground
from perfkit.training.tuning.session import Session

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class PlacementTuner(ReturnsResults, LightCallback):
    """Moves the live model to the simulator's candidates, times training steps, and keeps the fastest.

    It needs `PlacementStrategy` or `PipelineStrategy`, and tunes again when the step time drifts.

    Args:
        trials: The most candidates to try in a round, besides the placement that it starts from.
        steps_per_trial: The optimizer steps to time on each. The first after a move comes on top.
    """

    _returned = ("_state",)

    def __init__(self, trials: int = 8, *, steps_per_trial: int = 3) -> None:
        require("PlacementTuner")
        for name, count in (("trials", trials), ("steps_per_trial", steps_per_trial)):
            if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
                raise PerfkitError(f"{name}={count!r} is not a count. Give a whole number, 1 or more.")
        self.trials, self.steps_per_trial = int(trials), int(steps_per_trial)
        self._state: TuningState | None = None
        self._model: weakref.ref[LightningModule] | None = None
        self._session: Session | None = None

    @property
    def plan(self) -> PlacementPlan | None:
        """The last round's winner; before that, the placement that it started from."""
        return self._state.plan if self._state else None

    @property
    def _planning(self) -> bool:
        return self._session is not None and self._session.is_trying

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_model": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if stage != "fit":
            return
        _ground_of(trainer)
        self._return_results(trainer)
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise PerfkitError(
                "PlacementTuner cannot trace or repeat a training_step that takes dataloader_iter. "
                "Have it take the batch, or leave the tuner out."
            )
        if self._model is None or self._model() is not pl_module:
            self._state, self._model = None, weakref.ref(pl_module)
        RunLog(trainer)  # Now, so that a checkpoint about to be loaded can name the run to continue.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        ground = _ground_of(trainer)(trainer)
        if obstacle := ground.obstacle():
            if trainer.is_global_zero:
                warnings.warn(
                    f"PlacementTuner has nothing to tune: {obstacle}.", PerfkitWarning, stacklevel=2
                )
            return
        RunLog(trainer).log_params(
            {"tuner_trials": self.trials, "tuner_steps_per_trial": self.steps_per_trial}
        )
        self._session = Session(self, trainer, ground)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.finish()
        self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def state_dict(self) -> dict[str, Any]:
        return {"tuning": self._state.model_dump_json()} if self._state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        source = "The checkpoint's PlacementTuner state"
        try:
            self._state = TuningState.from_data(
                parse_json(state_dict.get("tuning", "").encode(), source), source
            )
        except PerfkitError as error:
            self._state = None
            warnings.warn(f"PlacementTuner starts afresh. {error}", PerfkitWarning, stacklevel=2)


def _ground_of(trainer: Trainer) -> type[Ground]:
    """They import numba, which is slow to load."""
    kind = getattr(trainer.strategy, "strategy_name", None)
    if kind == "placement":
        from perfkit.training.tuning.placement_ground import PlacementGround

        return PlacementGround
    if kind == "pipeline":
        from perfkit.training.tuning.pipeline_ground import PipelineGround

        return PipelineGround
    raise PerfkitError(
        f"PlacementTuner cannot move layers under {type(trainer.strategy).__name__}. Give the Trainer "
        "strategy=perfkit.PlacementStrategy() or strategy=perfkit.PipelineStrategy()."
    )
