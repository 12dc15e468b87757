"""The rows of `optlab plan`."""

from typing import Any

from optlab.catalog.host import Host
from optlab.plan.memory import Prediction, TakeShapes, predict_all
from optlab.plan.rules import judge
from optlab.schema.shapes import Refusal
from optlab.schema.trial import Cell


def plan_rows(
    cells: list[Cell], host: Host, take_shapes: TakeShapes | None = None
) -> list[dict[str, Any]]:
    """With `take_shapes`, every cell that could run on some machine gets its memory predicted."""
    rows = [plan_row(cell, host) for cell in cells]
    if take_shapes:
        valid = [index for index, row in enumerate(rows) if row["status"] != "invalid"]
        predictions = predict_all([cells[index] for index in valid], take_shapes)
        for index, prediction in zip(valid, predictions, strict=True):
            reason = prediction.memory_reason
            if isinstance(reason, Refusal) and rows[index]["status"] == "runnable":
                rows[index] |= {"status": "invalid", "reason": str(reason)}
            else:
                rows[index] |= vars(prediction)
    return rows


def plan_row(cell: Cell, host: Host) -> dict[str, Any]:
    verdict = judge(cell, host)
    unknown = {"steps": None} if cell.train.budget in ("epochs", "seconds") else {}
    status = {"status": verdict.status, "reason": verdict.reason}
    return cell_keys(cell) | unknown | status | vars(Prediction())


def cell_keys(cell: Cell) -> dict[str, Any]:
    """The row keys that say what a cell is."""
    return {
        "label": cell.label,
        "workload": cell.workload.label,
        **{axis: choice.name for axis, choice in cell.choices.items()},
        **cell.train.axis_values(),
        "lr": cell.choices["optimizer"].options.get("lr"),
    }
