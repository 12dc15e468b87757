"""Python that sets a cell up in the user's own code."""

from optlab.spec.trial import Cell


def snippet(cell: Cell) -> str:
    optimizer = cell.choices["optimizer"]
    return f"optimizer = optlab.optim.create({optimizer.name!r}, model, **{optimizer.options!r})\n"
