"""What perfkit raises and warns with."""

from __future__ import annotations


class PerfkitError(Exception):
    """The base of every refusal. The message names the cause and the remedy."""


class BudgetError(PerfkitError):
    """No plan meets the memory budget.

    `least_bytes` is the least memory that would do, in the budget's own terms: the activation peak
    for `budget=`, otherwise the whole peak. `least_share` is the least `budget=` that would do.
    """

    def __init__(self, message: str, least_bytes: int = 0, least_share: float | None = None) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes
        self.least_share = least_share


class UnrepeatableStep(PerfkitError):
    """Two dry runs of a step differed, so it has state that perfkit cannot put back."""


class PerfkitWarning(UserWarning):
    """Something the user should know, while training goes on."""
