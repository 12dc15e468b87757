"""The outcome of one check of `optlab selftest`."""

from typing import Literal

from optlab.schema.result import Stored


class CheckOutcome(Stored):
    status: Literal["passed", "measured", "failed", "skipped", "not run"]
    """`measured` is for speeds, which have no pass mark. `skipped` needs what the machine lacks."""
    detail: str
    """What was expected and seen, or why the check did not run."""
    table: list[list[str]] = []  # noqa: RUF012
    """Figures, below a row of titles."""
    log: str = ""


def judged(faults: list[str], seen: str) -> CheckOutcome:
    return CheckOutcome(status="failed" if faults else "passed", detail="; ".join(faults) or seen)
