"""Lets `ckpt_path` be a `runs:/` URI."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from perfkit.patches import Patches
from perfkit.tracking.run_files import downloaded_checkpoint, is_run_uri
from perfkit.tracking.store import Store
from perfkit.trainer.packages import from_each_package

STOCK_LOGGERS = from_each_package("loggers", "MLFlowLogger")


@contextlib.contextmanager
def local_checkpoint(path: Any, trainer: Any) -> Iterator[Any]:
    """Gives a path that Lightning can read. A run is looked for in the store of the trainer's logger."""
    if not is_run_uri(path):
        yield path
        return
    uris = [logger._tracking_uri for logger in trainer.loggers if isinstance(logger, STOCK_LOGGERS)]
    with downloaded_checkpoint(str(path), Store.at(uris[0]) if uris else Store.chosen()) as local:
        yield local


def accept_run_uri(trainer: Any, patches: Patches) -> None:
    """Has the stage that is being set up download its checkpoint, if a URI names it."""
    connector = trainer._checkpoint_connector

    def load(resume_start: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        patches.undo()
        with local_checkpoint(checkpoint_path, trainer) as local:
            resume_start(local, *args, **kwargs)
            if local is not checkpoint_path:
                connector._ckpt_path = checkpoint_path
                trainer.strategy.barrier()  # Under FSDP, all ranks read rank 0's copy.

    patches.wrap(connector, "resume_start", load)
