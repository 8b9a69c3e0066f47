"""Tries placements on real training steps, and keeps the fastest."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from perfkit._torch.features import require
from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import TuningState
from perfkit.trainer.batches import takes_iterator
from perfkit.trainer.protocols import HasPlan, HasSettings, SupportsTuning
from perfkit.trainer.run_log import LightCallback, RunLog
from perfkit.trainer.saved_plans import read_plan, unless_unreadable
from perfkit.trainer.spawned import ReturnsResults
from perfkit.tuning.session import TuningSession

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class PlacementTuner(ReturnsResults, HasPlan, HasSettings, LightCallback):
    """Tries several placements on real training steps, and keeps the fastest.

    It needs `PlacementStrategy` or `PipelineStrategy`, and tunes again when the step time drifts.

    Args:
        trials: The most candidates to try in a round, besides the placement that it starts from.
        steps_per_trial: The optimizer steps to time on each. One more runs first, untimed.
    """

    _returned = ("_state", "_reason")

    def __init__(self, trials: int = 8, *, steps_per_trial: int = 3) -> None:
        require("PlacementTuner")
        for name, count in (("trials", trials), ("steps_per_trial", steps_per_trial)):
            if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
                raise PerfkitError(f"{name}={count!r} is not a count. Give a whole number, 1 or more.")
        self.trials, self.steps_per_trial = int(trials), int(steps_per_trial)
        self._state: TuningState | None = None
        self._reason: str | None = None
        self._model: weakref.ref[LightningModule] | None = None
        self._session: TuningSession | None = None

    @property
    def plan(self) -> PlacementPlan | None:
        """The winner of the last round. Until the first round ends, the starting placement."""
        return state.plan if (state := self.state) else None

    @property
    def reason(self) -> str | None:
        """Why the last round's winner won. None until a round has ended here."""
        return (self._session and self._session.reason) or self._reason

    @property
    def is_planning(self) -> bool:
        return self._session is not None and self._session.is_trying

    @property
    def state(self) -> TuningState | None:
        """How far tuning has come, as checkpoints store it."""
        return self._session.state if self._session else self._state

    def _run_settings(self) -> Mapping[str, object]:
        return {"trials": self.trials, "steps_per_trial": self.steps_per_trial}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self.state, "_reason": self.reason, "_session": None, "_model": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if stage != "fit":
            return
        if not isinstance(trainer.strategy, SupportsTuning):
            raise PerfkitError(
                f"PlacementTuner cannot move layers under {type(trainer.strategy).__name__}. Give the "
                "Trainer strategy=perfkit.PlacementStrategy() or strategy=perfkit.PipelineStrategy()."
            )
        self._return_results(trainer)
        if takes_iterator(pl_module):
            raise PerfkitError(
                "PlacementTuner cannot trace or repeat a training_step that takes dataloader_iter. "
                "Make it take the batch instead, or remove the tuner."
            )
        if self._model is None or self._model() is not pl_module:
            self._state, self._reason, self._model = None, None, weakref.ref(pl_module)
        RunLog(trainer)  # Now, so that a checkpoint about to be loaded can name the run to continue.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        strategy = trainer.strategy.tunable()  # type: ignore[attr-defined]
        if reason := strategy.unsupported_reason():
            if trainer.is_global_zero:
                warn(f"PlacementTuner has nothing to tune: {reason}.")
            return
        RunLog(trainer).log_params(
            {"tuner_trials": self.trials, "tuner_steps_per_trial": self.steps_per_trial}
        )
        self._session = TuningSession(trainer, strategy, self._state, self.trials, self.steps_per_trial)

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
            self._state, self._reason = session.state, session.reason or self._reason
            session.close()

    def state_dict(self) -> dict[str, Any]:
        return {"tuning": state.model_dump_json()} if (state := self.state) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = None
        with unless_unreadable("PlacementTuner"):
            self._state = read_plan(TuningState, state_dict.get("tuning"))
