"""The winner for Lightning: the Trainer's flags, and a module with `configure_optimizers`.

The module keeps automatic optimization, and has only the hooks that the winner needs.
"""

from collections.abc import Iterator

from optlab.analysis.snippet import frameworks, parts
from optlab.analysis.snippet.parts import Program, Setup, block
from optlab.catalog.recipe import Code, call
from optlab.errors import InputError

_DOCSTRING = '''\
"""make_trainer().fit(Module(model, loss_fn), loader)

Hand it a new model, and `loss_fn(model, batch)`, which returns the batch's mean loss.
The loader is yours, with batches of BATCH_SIZE. A model that is a LightningModule can log
in training, but its hooks do not run: to keep them, copy these methods into it.
"""
'''
_ACCELERATORS = ("cpu", "cuda", "mps")


def write(setup: Setup) -> Program:
    frameworks.require_training(setup)
    if "closure" in setup.needs and setup.recipe.accumulation > 1:
        raise InputError(
            "its optimizer repeats the passes through a closure, and under accumulation "
            "Lightning repeats only the last micro-batch. Use --for torch."
        )
    methods = [_init(setup), _set_up(setup), _configure_optimizers(setup), *_steps(setup)]
    methods += [_casting(setup), _backward(setup), _clipping(setup), _first_gradients(setup)]
    methods += [*_overflows(setup), *_modes(setup)]
    module = block("class Module(L.LightningModule):", [_DOCSTRING, parts.methods(methods)])
    lines = [f"device = torch.device({setup.cell.device!r})"] * bool(setup.recipe.grad_scaler)
    lines += frameworks.with_flags("L.Trainer", list(_flags(setup)))
    definitions = [block("def make_trainer(**more):", lines), module]
    return Program(definitions, list(_not_included(setup)), "import lightning as L")


def _not_included(setup: Setup) -> Iterator[str]:
    yield from frameworks.not_included(setup)
    if setup.recipe.accumulation * frameworks.ranks(setup) > 1:
        yield (
            "weighting the batches of an update by Workload.count, such as their tokens. "
            "Lightning weights them equally, which differs where those counts do."
        )
    if setup.cell.device not in _ACCELERATORS:
        yield f"the device, {setup.cell.device!r}. Give make_trainer an accelerator for it."


def _flags(setup: Setup) -> Iterator[str]:
    cell, recipe = setup.cell, setup.recipe
    yield frameworks.MAX_STEPS
    yield "accumulate_grad_batches=ACCUMULATION,"
    yield f"gradient_clip_val={cell.train.clip or None!r},"
    yield "inference_mode=False,"  # A trial evaluates under no_grad, as torchao's FP8 needs.
    if recipe.grad_scaler:
        arguments = "16-mixed", Code("device.type"), Code(recipe.grad_scaler)
        yield f"plugins={call('L.pytorch.plugins.MixedPrecision', *arguments)},"
    elif recipe.autocast:
        yield f"precision={'bf16-mixed' if recipe.autocast == 'bfloat16' else '16-mixed'!r},"
    else:
        why = "  # It casts nothing; the module casts what the trials did."
        yield "precision='32-true'," + why * (recipe.dtype != "float32")
    if cell.device in _ACCELERATORS:
        yield f"accelerator={cell.device!r},"
    yield f"devices={frameworks.ranks(setup)!r},"
    if (ddp := frameworks.ddp_options(setup)) is not None:
        options = {key: value for key, value in ddp.items() if key != "ranks"}
        yield f"strategy={call('L.pytorch.strategies.DDPStrategy', options=options)},"


def _init(setup: Setup) -> Iterator[str]:
    yield f"def __init__(self, model, loss_fn{', seed=0' * setup.seeded}):"
    yield "super().__init__()"
    yield "self.model, self.loss_fn, self.is_set_up = model, loss_fn, False"
    logs = "model.log = lambda *args, **more: self.training and self.log(*args, **more)"
    yield block("if isinstance(model, L.LightningModule):  # Only the outer one may log.", [logs])
    yield from ["self.seed = seed"] * setup.seeded
    yield from ["self.averages = False"] * setup.may_average


def _set_up(setup: Setup) -> Iterator[str]:
    yield "def setup(self, stage):"
    yield block("if self.is_set_up:", ["return"])
    yield "model, loss_fn, device = self.model, self.loss_fn, self.trainer.strategy.root_device"
    yield from ["seed = self.seed"] * setup.seeded * ("seed" in "".join(setup.recipe.setup))
    yield from parts.starting_mode(setup)
    yield from setup.recipe.setup
    yield "self.model, self.loss_fn, self.is_set_up = model, loss_fn, True"


def _configure_optimizers(setup: Setup) -> Iterator[str]:
    yield "def configure_optimizers(self):"
    lines = list(frameworks.optimizer_and_scheduler(setup))
    yield "model = self.model"
    yield from ["device = self.device"] * ("device." in "".join(lines))
    yield from ["seed = self.seed"] * setup.seeded
    yield from lines
    yield 'return [optimizer], [{"scheduler": scheduler, "interval": "step"}]'


def _steps(setup: Setup) -> Iterator[list[str]]:
    loss = frameworks.within(frameworks.contexts(setup), ["loss = self.loss_fn(self.model, batch)"])
    before = frameworks.before_step(setup, "self.global_step")
    logs = 'self.log("batch_loss", loss)', "return loss"
    yield ["def training_step(self, batch, batch_idx):", *before, *loss, *logs]
    more = ", sync_dist=True" * (frameworks.ranks(setup) > 1)
    yield [
        "def validation_step(self, batch, batch_idx):",
        *loss,
        f'self.log("val_loss", loss{more})',
    ]


def _casting(setup: Setup) -> Iterator[str]:
    if (dtype := setup.recipe.dtype) != "float32":
        yield "def on_after_batch_transfer(self, batch, dataloader_idx):"
        yield '"""Casts every floating tensor. Spare those that must stay in fp32."""'
        precision = f"{'bf16' if dtype == 'bfloat16' else '16'}-true"
        yield f"return L.pytorch.plugins.HalfPrecision({precision!r}).convert_input(batch)"


def _backward(setup: Setup) -> Iterator[str]:
    line = "loss.backward(create_graph=True)" if "graph" in setup.needs else "loss.backward()"
    line = "self.trainer.optimizers[0].backward(loss)" if setup.recipe.wrapper_steps else line
    lines = [*frameworks.own_gradients(setup), line]
    if lines != ["loss.backward()"]:
        yield from ("def backward(self, loss):", *lines)


def _clipping(setup: Setup) -> Iterator[str]:
    if not (setup.cell.train.clip and (setup.recipe.wrapper_steps or setup.recipe.grad_scaler)):
        return
    yield "def configure_gradient_clipping(self, optimizer, gradient_clip_val, **more):"
    if setup.recipe.wrapper_steps:
        yield "optimizer.clip_grad_norm(gradient_clip_val)"
        return
    yield '"""Lightning neither unscales nor clips for a fused optimizer."""'
    unscale = "self.trainer.scaler.unscale_(optimizer)"
    yield block('if getattr(optimizer, "_step_supports_amp_scaling", False):', [unscale])
    yield "torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)"


def _first_gradients(setup: Setup) -> Iterator[str]:
    if "gradients" in setup.needs:
        yield "def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):"
        yield '"""The optimizer starts from gradients, and then calls its closure for more."""'
        yield "optimizer_closure()"
        if setup.cell.train.clip:
            yield "self.clip_gradients(optimizer, self.trainer.gradient_clip_val)"
        yield "optimizer.step(closure=optimizer_closure)"


def _overflows(setup: Setup) -> Iterator[list[str]]:
    if setup.recipe.grad_scaler and not setup.averages:
        scale = "self.trainer.scaler.get_scale()"
        yield ["def on_before_optimizer_step(self, optimizer):", f"self.scale = {scale}"]
        applied = f"if {scale} >= self.scale:  # An overflow skips the update."
        yield [
            "def lr_scheduler_step(self, scheduler, metric):",
            block(applied, ["scheduler.step()"]),
        ]


def _modes(setup: Setup) -> Iterator[list[str]]:
    """Training weights come back only at the next batch, so checkpoints get the averaged ones."""
    hooks = {
        "on_train_batch_start(self, batch, batch_idx)": "train",
        "on_validation_start(self)": "eval",
        "on_train_epoch_end(self)": "eval",
    }
    for hook, mode in hooks.items():
        if lines := frameworks.switch(setup, "optimizer", mode):
            yield [f"def {hook}:", block("for optimizer in self.trainer.optimizers:", lines)]
