"""The heuristic for a step with no plan yet. Keeping nothing would peak as high as keeping everything."""

from __future__ import annotations


class FirstStepPolicy:
    """Drops all that it can, but now and then keeps everything that is live, which cuts the graph.

    Stretches between cuts grow with what has been kept, so both grow as the root of the step's size.
    In backward, a stretch too long for the room is replayed several times, a tail at a time.
    """

    def __init__(self, room_bytes: float, share: float = 1.0) -> None:
        self._room, self._share = room_bytes, share
        self._saved = self._saved_since_cut = self._kept = self._largest = 0

    def note_saved(self, nbytes: int) -> None:
        self._saved += nbytes
        self._saved_since_cut += nbytes
        self._largest = max(self._largest, nbytes)

    def cuts_here(self, live_bytes: int) -> bool:
        worthwhile = live_bytes > 0 and self._saved_since_cut >= 2 * self._kept + 10 * live_bytes
        if not worthwhile or self._kept + live_bytes > self._room / 4:
            return False
        self._kept += live_bytes
        self._saved_since_cut = 0
        return True

    def replay_allowance(self) -> float:
        # Gradients and workspaces have not been seen yet, and get most of what is free.
        free = min(self._room, self._share * self._saved) - self._kept - 4 * self._largest
        return max(free / 2, self._largest, self._saved / 200)
