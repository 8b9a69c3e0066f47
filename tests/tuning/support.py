import csv
from pathlib import Path

from perfkit.tuning import step_timer


class MadeUpTime:
    """Stands in for the tuner's clock. A batch takes as long as a test says."""

    def __init__(self, monkeypatch):
        self._ms, self._unread = 0.0, []
        monkeypatch.setattr(step_timer, "StepClock", lambda devices: self)

    def pass_ms(self, ms):
        self._ms += ms

    def begin(self):
        self._ms = 0.0

    def end(self, note):
        self._unread.append((note, [self._ms]))

    def finished(self, wait):
        unread, self._unread = self._unread, []
        return unread


def trials_of(logger):
    table = Path(logger.log_dir, "tuner/trials.csv")
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []
