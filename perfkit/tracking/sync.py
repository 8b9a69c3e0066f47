"""Delivers the spools that runs left behind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from filelock import Timeout

from perfkit.errors import PerfkitError
from perfkit.tracking.spool import Spool, spool_roots
from perfkit.tracking.store import DEFAULT_FOLDER, Store
from perfkit.tracking.writer_process import WriterProcess


@dataclass(frozen=True)
class Outcome:
    message: str
    failed: bool = False
    notices: list[str] = field(default_factory=list)


def deliver_leftovers(store: Store) -> Iterator[Outcome]:
    """Each spool goes to the store that it was written for; `store` only says where else to look."""
    here = Store.at(f"sqlite:///{DEFAULT_FOLDER}/mlflow.db")
    for root in dict.fromkeys([*spool_roots(store), *spool_roots(here)]):
        for spool in Spool.all_under(root):
            try:
                yield _deliver(spool)
            except PerfkitError as error:
                if spool.folder.exists():  # Otherwise its own writer finished meanwhile.
                    yield Outcome(str(error), failed=True)
            except OSError as error:
                yield Outcome(
                    f"{spool.folder} cannot be sent ({error.strerror}). Make it writable.", failed=True
                )


def _deliver(spool: Spool) -> Outcome:
    header, store = spool.read_header(), spool.store()
    run = f"{(header.run_name or header.run_key)!r} of {header.experiment!r}"
    try:
        with spool.lock("producer").acquire(timeout=0):
            with spool.lock("writer").acquire(timeout=0):
                pass
            writer = WriterProcess(spool, live=False)
            delivered = writer.finish()
    except Timeout:
        return Outcome(f"Run {run} is still being written, and sends its own.")
    if delivered:
        return Outcome(f"Sent run {run} to {store}.", notices=writer.notices)
    message = (
        f"Run {run} was not sent to {store} ({writer.trouble}). It stays in {spool.folder}: "
        "try again when the store works, or delete that folder to drop it."
    )
    return Outcome(message, failed=True, notices=writer.notices)
