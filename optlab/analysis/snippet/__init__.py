"""Python that sets a cell up in the user's own code, from the recipes of its techniques."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from optlab.analysis.snippet import hf_trainer, lightning, own_loop
from optlab.analysis.snippet.parts import Program, Setup, comment, read_setup
from optlab.errors import InputError
from optlab.schema.trial import Cell
from optlab.targets import is_saved

FRAMEWORKS = {"torch": own_loop.write, "trainer": hf_trainer.write, "lightning": lightning.write}


@dataclass(frozen=True)
class Snippet:
    code: str
    not_included: list[str]
    """What the trials had and the code lacks. The code's first comments say so too."""
    refusal: str | None = None
    """Why there is no code, in which case `code` is a comment."""


def write_snippet(
    cell: Cell,
    blocks: Sequence[str] = (),
    stop_step: int | None = None,
    needs: Sequence[str] = (),
    framework: str = "torch",
) -> Snippet:
    """The code for one of FRAMEWORKS.

    `blocks` names the modules that the cell's trials checkpointed. With `stop_step`, training
    ends there, partway through the cell's schedule. `needs` are its trials' `step_needs`.
    """
    try:
        setup = read_setup(cell, blocks, stop_step, needs)
        program = FRAMEWORKS[framework](setup)
    except InputError as error:
        refusal = f"There is no code for {cell.label!r}: {str(error)!r}"
        return Snippet(comment(refusal) + "\n", [], refusal)
    sections = ["\n".join(_head(setup, program)), *program.definitions]
    return Snippet("\n\n\n".join(sections) + "\n", program.not_included)


def snippet(
    cell: Cell, blocks: Sequence[str] = (), stop_step: int | None = None, needs: Sequence[str] = ()
) -> str:
    """A class `Trainer`, for a training loop of the user's own."""
    return write_snippet(cell, blocks, stop_step, needs).code


def _head(setup: Setup, program: Program) -> list[str]:
    train, body = setup.cell.train, "\n".join(program.definitions)
    head = [comment(f"Sets up {setup.cell.label!r}.")]
    for missing in program.not_included:
        opening = "NOT INCLUDED" + ", so add it" * (missing in setup.left_out.values())
        head += map(comment, textwrap.wrap(f"{opening}: {missing}", 98, subsequent_indent="  "))
    for choice in setup.cell.choices.values():
        if choice.target and is_saved(choice.target):
            origin = "is loaded from the copy that optlab pickled, which runs its code"
            head.append(comment(f"{choice.name!r} {origin}."))
    used = ["contextlib"] * ("@contextlib." in body)
    used += [module for module in ("functools", "pkgutil", "runpy") if f" {module}." in body]
    head += [*(f"import {module}" for module in used), ""]
    head += [*sorted(filter(None, ["import torch", program.library])), "", "import optlab"]
    head += ["import optlab.targets"] * ("optlab.targets." in body)
    head += ["from optlab.optim import lr_factor"] * ("lr_factor(" in body)
    head += ["", f"BATCH_SIZE = {train.batch_size}"]
    if setup.recipe.trains:
        why = "  # Validation is best here, and gets worse afterwards." if setup.stop_step else ""
        head += [f"STEPS = {setup.stop_step or train.steps}{why}"]
        head += [f"SCHEDULE_LENGTH = {train.steps}"] * ("SCHEDULE_LENGTH," in body)
        head += [f"ACCUMULATION = {train.accumulation}"]
    return head
