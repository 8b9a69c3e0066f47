"""Advice on how often a fit validates and saves."""

from __future__ import annotations

from typing import Any

from perfkit.profiler.advice.facts import FitFacts
from perfkit.trainer.remedies import Advice

_FACTORS = (2, 3, 5)


def fewer_validations(facts: FitFacts) -> Advice | None:
    trainer: Any = facts.trainer
    steers_training = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    if steers_training or trainer.early_stopping_callbacks or not trainer.val_check_batch:
        return None
    interval, epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if epochs and interval >= trainer.num_training_batches:
        count, name, now = facts.validations, "check_val_every_n_epoch", epochs
    else:  # Lightning counts the batches anew in each epoch, unless it is told to ignore epochs.
        per_epoch = trainer.num_training_batches // interval if epochs else facts.validations
        count, name, now = int(min(facts.validations, per_epoch)), "val_check_interval", interval
    if count < 2:
        return None
    factor = _divisor_of(count) or 2
    seconds = (facts.figures["validation_s"] - facts.sanity_check_s) * (1 - count // factor / count)
    return Advice(f"Trainer({name}={now * factor})", f"{seconds:,.1f} s of validation")


def fewer_checkpoints(facts: FitFacts) -> Advice | None:
    trainer: Any = facts.trainer
    if (
        len(trainer.checkpoint_callbacks) != 1
        or getattr(trainer.checkpoint_callback, "monitor", "") is not None
    ):
        return None  # One that monitors a metric would miss the best weights.
    settings = trainer.checkpoint_callback.state_key  # the only public record of the steps
    if every := trainer.checkpoint_callback.every_n_epochs:
        name, count = "every_n_epochs", trainer.current_epoch // every
    elif every := int(settings.partition("'every_n_train_steps': ")[2].partition(",")[0] or 0):
        name, count = "every_n_train_steps", trainer.global_step // every
    else:
        return None
    if not (factor := _divisor_of(count)):
        return None
    seconds = facts.figures["saving_s"] * (1 - 1 / factor)
    return Advice(f"ModelCheckpoint({name}={every * factor})", f"{seconds:,.1f} s of saving")


def _divisor_of(count: int) -> int | None:
    """Returns a factor by which to thin out that many events, such that the last one stays."""
    return next((factor for factor in _FACTORS if count and count % factor == 0), None)
