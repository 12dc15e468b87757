"""The rows of `optlab plan`."""

from typing import Any

from optlab.catalog.host import Host
from optlab.plan.rules import judge
from optlab.spec.trial import Cell


def plan_row(cell: Cell, host: Host) -> dict[str, Any]:
    verdict = judge(cell, host)
    return {
        "label": cell.label,
        "workload": cell.workload.name,
        **{axis: choice.name for axis, choice in cell.choices.items()},
        "status": verdict.status,
        "reason": verdict.reason,
        "lr": cell.choices["optimizer"].options.get("lr"),
    }
