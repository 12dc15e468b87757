"""The winner as a class `Trainer`, for a training loop of the user's own."""

from collections.abc import Iterator

from optlab.analysis.snippet import parts
from optlab.analysis.snippet.parts import Program, Setup, block
from optlab.catalog.recipe import Recipe

_DOCSTRING = '''\
"""Hand it a new model, and `loss_fn(model, batch)`, which returns the batch's mean loss.

Batches belong on the device, with the model's floating inputs in `dtype`.
"""
'''


def write(setup: Setup) -> Program:
    recipe = setup.recipe
    step = _step(setup) if recipe.trains else ()
    body = parts.methods([_init(setup), _loss(recipe), step, _evaluating(setup)])
    trainer = block("class Trainer:", [_DOCSTRING, f"dtype = torch.{recipe.dtype}\n", body])
    return Program([trainer], list(setup.left_out.values()))


def _init(setup: Setup) -> Iterator[str]:
    cell, recipe = setup.cell, setup.recipe
    counts = recipe.trains and recipe.accumulation > 1
    more = ", seed=0" * setup.seeded + ", count=lambda batch: 1" * counts
    yield f"def __init__(self, model, loss_fn, device={cell.device!r}{more}):"
    if counts:
        yield '"""`count` is Workload.count: how many items the loss of a batch is the mean of."""'
        yield "self.count = count"
    yield "self.device = device = torch.device(device)"
    yield from parts.starting_mode(setup)
    yield from recipe.setup
    yield "self.model, self.loss_fn = model, loss_fn"
    if not recipe.trains:
        return
    yield from parts.optimizer_lines(setup, "self.optimizer")
    if recipe.grad_scaler:
        yield f"self.scaler = {recipe.grad_scaler}"
    if recipe.before_step:
        yield "self.steps = 0"
    if setup.may_average:
        yield "self.averages = optlab.optim.is_schedule_free(self.optimizer)"
    if not setup.averages:
        yield "self.scheduler = " + parts.scheduler(setup, "self.optimizer")


def _loss(recipe: Recipe) -> Iterator[str]:
    yield "def loss(self, batch):"
    line = "return self.loss_fn(self.model, batch)"
    yield block(f"with {', '.join(recipe.contexts)}:", [line]) if recipe.contexts else line


def _step(setup: Setup) -> Iterator[str]:
    recipe, needs = setup.recipe, setup.needs
    scaled, single = recipe.grad_scaler is not None, recipe.accumulation == 1
    if single:
        yield "def step(self, batch):"
        yield '"""One update. Returns the training loss."""'
    else:
        yield "def step(self, *batches):"
        yield '"""One update, from ACCUMULATION batches. Returns the training loss."""'
    yield from recipe.before_step
    passes = list(_passes(setup))
    loss = "loss.detach()" + ".clone()" * setup.replays if single else "total"
    if "closure" in needs:
        lines = ["self.optimizer.zero_grad()", *passes, f"losses.append({loss})"]
        yield from ("losses = []\n", block("def closure():", [*lines, "return losses[-1]\n"]))
        yield from ["closure()"] * ("gradients" in needs)
        loss = "losses[0]"
    else:
        yield from passes
    applied = None
    if scaled:
        yield "scale = self.scaler.get_scale()"
        yield from ("self.scaler.step(self.optimizer)", "self.scaler.update()")
        applied = "self.scaler.get_scale() >= scale"
    else:
        yield f"self.optimizer.step({'closure' * ('closure' in needs)})"
        if setup.wrapper_scales:
            applied = "not self.optimizer.step_skipped"
    yield "self.optimizer.zero_grad()"
    if not setup.averages:
        line = "self.scheduler.step()"
        yield block(f"if {applied}:  # an overflow skips the update", [line]) if applied else line
    yield from ["self.steps += 1"] * bool(recipe.before_step)
    yield f"return {loss}"


def _passes(setup: Setup) -> Iterator[str]:
    """Forward, backward and clipping."""
    recipe, keeps_graph = setup.recipe, "graph" in setup.needs
    scaled, clip = recipe.grad_scaler is not None, setup.cell.train.clip
    backward = f"loss.backward({'create_graph=True' * keeps_graph})"
    backward = "self.scaler.scale(loss).backward()" if scaled else backward
    backward = "self.optimizer.backward(loss)" if recipe.wrapper_steps else backward
    mark = [parts.MARK_STEP] * setup.replays
    share = ".float() * (self.count(batch) / items)" * (recipe.accumulation > 1)
    forward = f"loss = self.loss(batch){share}"
    if keeps_graph:
        forward = block(f"with {parts.MATH_ATTENTION}:", [forward])
    if recipe.accumulation == 1:
        yield from (*mark, forward, backward)
    else:
        yield "total, items = 0, sum(map(self.count, batches))"
        if setup.replays:
            zeros = "param.grad = torch.zeros_like(param) if param.requires_grad else None"
            yield parts.OWN_GRADIENTS
            yield block("for param in self.model.parameters():", [zeros])
        lines = [*mark, forward, backward, "total = total + loss.detach()"]
        yield block("for batch in batches:", lines)
    if clip and recipe.wrapper_steps:
        yield f"self.optimizer.clip_grad_norm({clip!r})"
    elif clip:
        yield from ["self.scaler.unscale_(self.optimizer)"] * scaled
        yield f"torch.nn.utils.clip_grad_norm_(self.model.parameters(), {clip!r})"


def _evaluating(setup: Setup) -> Iterator[str]:
    recipe = setup.recipe

    def switch(mode: str) -> list[str]:
        line = f"self.optimizer.{mode}()"
        if recipe.trains and setup.averages:
            return [line]
        return [block("if self.averages:", [line])] if recipe.trains and setup.may_average else []

    yield "@contextlib.contextmanager\ndef evaluating(self):"
    if switch("eval"):
        yield '"""Evaluate and save in here, at the averaged weights. BatchNorm needs a refresh."""'
    modes = "with optlab.nn.keeping_modes(self.model), torch.no_grad():"
    yield from (*switch("eval"), block(modes, ["self.model.eval()", "yield"]), *switch("train"))
