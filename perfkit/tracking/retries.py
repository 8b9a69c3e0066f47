"""How long the writer waits for a store: between tries, and before it gives up."""

from __future__ import annotations

import contextlib
import math
import os
import random
import time
from collections import deque
from collections.abc import Iterator

from perfkit.formats.sizes import MIB

GIVE_UP_S = 9.0  # Leaves a second of the promised ten for the two processes to end.
TICK_S = 0.1
FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0
_PERMANENT_RETRY_S = 300.0  # An admin may grant a permission meanwhile.
# On a crowded machine loading MLflow can take all that time, and one failure proves little.
_LEAST_FAILING_S = 2.5
# A writer that used this little CPU in this long is waiting for the store, not starting up.
_IDLE_WINDOW_S, _IDLE_CPU_S = 3.0, 0.02
# A server answers an upload only once it has copied the file on to its own storage.
_STORING_S, _STORING_BYTES_PER_S = 120, MIB
_UPLOAD_CPU_S = 0.001  # An upload that uses this much is moving bytes.
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


def retry_delay(failures: int, permanent: bool) -> float:
    """Returns the seconds until the next try. They vary, so that a team's jobs do not all try at once."""
    doubled = min(FIRST_RETRY_S * 2 ** min(failures - 1, 16), _LONGEST_RETRY_S)
    return max(FIRST_RETRY_S, (_PERMANENT_RETRY_S if permanent else doubled) * random.uniform(0.8, 1))


class GiveUpTimer:
    """Decides when the writer gives up on a store that fails or hangs.

    The thread that sends says what it is doing, and another asks `has_expired` at each tick.
    """

    def __init__(self) -> None:
        self.needs_store = False  # Whether a wait now would be a wait for the store.
        self._progress_at = time.monotonic()
        self._failing_since = math.inf
        self._cpu_times: deque[float] = deque(maxlen=round(_IDLE_WINDOW_S / TICK_S))
        self._upload_silence_s = 0  # How long the upload under way may stand still.
        self._moved_at, self._cpu_when_moved = 0.0, 0.0

    def restart(self) -> None:
        self._progress_at = time.monotonic()

    def succeeded(self) -> None:
        self._progress_at, self._failing_since = time.monotonic(), math.inf

    def failed(self, since: float = math.inf) -> None:
        self.needs_store, self._failing_since = True, min(self._failing_since, since, time.monotonic())

    @contextlib.contextmanager
    def uploading(self, size: int) -> Iterator[None]:
        """Extends the timeouts: for as long as bytes move, and then for as long as storing them can take."""
        usual, began = os.environ[_TIMEOUT], time.monotonic()
        silence_s = max(int(usual), _STORING_S + size // _STORING_BYTES_PER_S)
        self._moved_at, self._upload_silence_s = began, silence_s
        os.environ[_TIMEOUT] = str(silence_s)
        try:
            yield
            self.succeeded()
        except Exception:
            self.failed(since=began)  # Or a second long try would begin before the writer gives up.
            raise
        finally:
            os.environ[_TIMEOUT], self._upload_silence_s = usual, 0

    def has_expired(self) -> bool:
        """Whether the store has failed, or kept silent, for too long."""
        now, cpu = time.monotonic(), time.process_time() - time.thread_time()
        if silence_s := self._upload_silence_s:  # Not every artifact store has a timeout of its own.
            self._cpu_times.clear()
            if cpu > self._cpu_when_moved + _UPLOAD_CPU_S:
                self._moved_at, self._cpu_when_moved = now, cpu
            return now > self._moved_at + silence_s + GIVE_UP_S
        times = self._cpu_times
        times.append(cpu)
        if not self.needs_store:
            times.clear()
        idle = len(times) == times.maxlen and times[-1] - times[0] < _IDLE_CPU_S
        failing = now > self._failing_since + _LEAST_FAILING_S
        return (failing or idle) and now >= self._progress_at + GIVE_UP_S
