"""What the code for transformers' Trainer and for Lightning shares."""

from collections.abc import Iterator, Mapping
from typing import Any

from optlab.analysis.snippet import parts
from optlab.analysis.snippet.parts import Setup, block
from optlab.errors import InputError

MAX_STEPS = "max_steps=STEPS,  # For another length change the constant, which the schedule reads."


def require_training(setup: Setup) -> None:
    if not setup.recipe.trains:
        raise InputError("it was measured on inference, so nothing trains. Use --for torch.")


def ddp_options(setup: Setup) -> Mapping[str, Any] | None:
    """DDP is the one value of `parallel` under which both frameworks take our optimizers."""
    return setup.recipe.cell["parallel"] if setup.cell.choices["parallel"].name == "ddp" else None


def ranks(setup: Setup) -> int:
    return (ddp_options(setup) or {}).get("ranks", 1)


def not_included(setup: Setup) -> Iterator[str]:
    """What neither framework can be given."""
    for axis, technique in setup.left_out.items():
        if axis != "parallel" or ddp_options(setup) is None:
            yield technique
    if (count := setup.recipe.cell["parallel"].get("ranks", 1)) != ranks(setup):
        yield (
            f"the other ranks' batches. The code trains in one process, on 1/{count} of the "
            "samples that the lr was chosen for."
        )
    if setup.averages or setup.may_average:
        yield (
            "a refresh of any BatchNorm statistics before evaluation, which a schedule-free "
            "optimizer needs."
        )


def contexts(setup: Setup) -> list[str]:
    """Those around the forward pass, without the autocast that the framework's flag gives."""
    own = [each for each in setup.recipe.contexts if not each.startswith("torch.autocast(")]
    return own + [parts.MATH_ATTENTION] * ("graph" in setup.needs)


def within(entered: list[str], lines: list[str]) -> list[str]:
    return [block(f"with {', '.join(entered)}:", lines)] if entered else lines


def optimizer_and_scheduler(setup: Setup) -> Iterator[str]:
    yield from parts.optimizer_lines(setup, "optimizer")
    if setup.may_average:
        yield "self.averages = optlab.optim.is_schedule_free(optimizer)"
    if setup.averages:
        yield "# The optimizer has its own warm-up, and averages its weights in place of a decay."
    elif setup.wrapper_scales:
        yield "# An overflow skips the update, and the schedule waits."
    update = "update - optimizer.skipped_steps" if setup.wrapper_scales else "update"
    yield "scheduler = " + parts.scheduler(setup, "optimizer", update)


def switch(setup: Setup, optimizer: str, mode: str) -> list[str]:
    """The lines that put a schedule-free optimizer in its train or eval mode."""
    line = f"{optimizer}.{mode}()"
    return [line] if setup.averages else [block("if self.averages:", [line])] * setup.may_average


def before_step(setup: Setup, steps: str) -> list[str]:
    """The lines before each forward pass. `steps` is the framework's count of updates."""
    lines = setup.recipe.before_step
    return [f"self.steps = {steps}"] * bool(lines) + lines + [parts.MARK_STEP] * setup.replays


def own_gradients(setup: Setup) -> list[str]:
    if not (setup.replays and setup.recipe.accumulation > 1):
        return []
    zeros = block(
        "if param.requires_grad and param.grad is None:", ["param.grad = torch.zeros_like(param)"]
    )
    return [parts.OWN_GRADIENTS, block("for param in self.model.parameters():", [zeros])]


def with_flags(function: str, flags: list[str]) -> list[str]:
    """The end of a function that calls another with these keywords, and with its own `more`."""
    return [block("flags = dict(", flags), ")", f"return {function}(**flags | more)"]
