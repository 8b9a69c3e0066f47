"""`LightningCLI`'s configuration, which goes into the run instead of a folder that all runs share."""

from __future__ import annotations

from typing import Any

from perfkit.tracking.redaction import masked, redact_value, without_secrets
from perfkit.tracking.store import Store
from perfkit.trainer.packages import lightning_classes


def take_over_saving(trainer: Any, logger: Any) -> list[Any]:
    """Returns the `SaveConfigCallback`s that have yet to save, and keeps them out of the logger's folder.

    Call it on each rank, before their `setup`.
    """
    savers = [it for it in trainer.callbacks if "SaveConfigCallback" in lightning_classes(it)]
    savers = [saver for saver in savers if not saver.already_saved]
    for saver in savers:
        if trainer.logger is logger and not (saver.overwrite and logger.save_dir):
            saver.save_to_log_dir = False
    return savers


def config_text(saver: Any, store: Store) -> str:
    """Returns the configuration without the store's login, which a repeat takes from the environment."""
    text = saver.parser.dump(saver.config, skip_none=False)
    return redact_value(text.replace(store.uri, masked(without_secrets(store.uri))), store.uri)
