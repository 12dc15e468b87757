"""The winner for `transformers.Trainer`: its arguments, and a subclass with the optimizer.

The subclass overrides only what the winner needs.
"""

from collections.abc import Iterator

from optlab.analysis.snippet import frameworks, parts
from optlab.analysis.snippet.parts import Program, Setup, block
from optlab.catalog.traits import Trait
from optlab.errors import InputError

_DOCSTRING = '''\
"""Trainer(model, training_arguments(), train_dataset=...).train()

Hand it a new model that returns its own mean loss. The data, its order and its evaluation
are yours. The arguments for the lr, the optimizer and the schedule have no effect.
"""
'''


def write(setup: Setup) -> Program:
    frameworks.require_training(setup)
    if "closure" in setup.needs:
        raise InputError(
            "its optimizer repeats the passes through a closure, and transformers.Trainer gives "
            "it none. Use --for torch or --for lightning."
        )
    methods = [_init, _count, _get_batch_samples, _training_step, _compute_loss, _train, _save]
    body = parts.methods(method(setup) for method in methods)
    trainer = block("class Trainer(transformers.Trainer):", [_DOCSTRING, body])
    arguments = frameworks.with_flags("transformers.TrainingArguments", list(_arguments(setup)))
    definitions = [block("def training_arguments(**more):", arguments), trainer]
    return Program(definitions, list(_not_included(setup)), "import transformers")


def _not_included(setup: Setup) -> Iterator[str]:
    yield from frameworks.not_included(setup)
    if (ranks := frameworks.ranks(setup)) > 1:
        yield f"starting the ranks. Run your script with torchrun --nproc-per-node {ranks}."
    elif setup.cell.device == "cuda":
        yield (
            "keeping to one GPU. Trainer gives a batch to each that it sees, so set "
            "CUDA_VISIBLE_DEVICES."
        )
    if setup.cell.workload.target:
        yield "keeping any layers in eval mode. Trainer calls model.train() before every batch."
    if setup.recipe.grad_scaler:
        yield (
            "holding the schedule on an overflow if the optimizer is fused. Trainer does not see "
            "that such an optimizer has skipped its update."
        )
    if Trait.ADAPTER in setup.recipe.traits:
        yield (
            "saving the adapters alone. Checkpoints hold the whole model, for this class to "
            "resume from; optlab.nn.lora_state_dict(model) gives what was trained."
        )


def _arguments(setup: Setup) -> Iterator[str]:
    train = setup.cell.train
    yield frameworks.MAX_STEPS
    yield "per_device_train_batch_size=BATCH_SIZE,"
    yield "gradient_accumulation_steps=ACCUMULATION,"
    yield f"max_grad_norm={train.clip!r}," + "  # Trainer's default would clip." * (not train.clip)
    if setup.recipe.autocast:
        yield "bf16=True," if setup.recipe.autocast == "bfloat16" else "fp16=True,"
    if setup.cell.device == "cpu":
        yield "use_cpu=True,  # It was measured on a CPU."
    if train.workers:
        yield f"dataloader_num_workers={train.workers},"
    if (ddp := frameworks.ddp_options(setup)) is not None:
        yield f"ddp_find_unused_parameters={ddp.get('find_unused_parameters', False)!r},"
        if "bucket_cap_mb" in ddp:
            yield f"ddp_bucket_cap_mb={ddp['bucket_cap_mb']!r},"


def _wraps_loss(setup: Setup) -> bool:
    return any("loss_fn" in line for line in setup.recipe.setup)


def _weighs_batches(setup: Setup) -> bool:
    return setup.recipe.accumulation * frameworks.ranks(setup) > 1


def _init(setup: Setup) -> Iterator[str]:
    recipe = setup.recipe
    yield "def __init__(self, model, args, **more):"
    yield "self.device = device = args.device"
    yield from ["seed = args.seed"] * setup.seeded
    yield from ["loss_fn = super().compute_loss"] * _wraps_loss(setup)
    yield from recipe.setup
    yield from ["self.loss_fn = loss_fn"] * _wraps_loss(setup)
    yield from frameworks.optimizer_and_scheduler(setup)
    adapts = Trait.ADAPTER in recipe.traits
    if adapts:
        yield "model._hf_peft_config_loaded = True  # Or Trainer refuses a quantized checkpoint."
    yield "super().__init__(model, args, optimizers=(optimizer, scheduler), **more)"
    if adapts:
        yield "model._hf_peft_config_loaded = False  # Or checkpoints leave out a trained head."
        save = "save = functools.partial(model.save_pretrained, save_original_format=False)"
        yield "# transformers cannot convert the weights of a quantized checkpoint back."
        yield block('if hasattr(model, "save_pretrained"):', [save, "model.save_pretrained = save"])
    if _weighs_batches(setup):
        yield "self.loss_is_scaled_for_ga = False"
    if recipe.grad_scaler:
        yield f"self.accelerator.scaler = {recipe.grad_scaler}"
        yield "self.accelerator.native_amp = True  # On a CPU, fp16=True alone would mean fp32."
    if recipe.wrapper_steps:
        yield "# The optimizer scales and clips the gradients, in fp32."
        yield "self.accelerator.backward = optimizer.backward"
        yield "self.accelerator.clip_grad_norm_ = lambda _, norm: optimizer.clip_grad_norm(norm)"
    if "graph" in setup.needs:
        yield "self.accelerator.backward = lambda loss: loss.backward(create_graph=True)"


def _count(setup: Setup) -> Iterator[str]:
    if not _weighs_batches(setup):
        return
    yield "def count(self, batch):"
    yield '"""How many items the loss of a batch is the mean of."""'
    yield block('if "labels" not in batch:', ["return 1"])
    yield "generates = isinstance(self.model, transformers.GenerationMixin)"
    yield "first = 1 if generates and not self.model.config.is_encoder_decoder else 0"
    yield 'return int((batch["labels"][..., first:] != -100).sum())'


def _get_batch_samples(setup: Setup) -> Iterator[str]:
    if not _weighs_batches(setup):
        return
    yield "def get_batch_samples(self, *arguments):"
    yield '"""Models such as BERT ignore Trainer\'s own count, and their losses would add up."""'
    yield "batches, _ = super().get_batch_samples(*arguments)"
    yield "mean = sum(map(self.count, batches)) / max(1, len(batches))"
    if frameworks.ranks(setup) > 1:
        yield 'mean = self.accelerator.reduce(torch.tensor(mean, device=self.device), "mean")'
    yield "self.mean_count = mean or 1"
    yield "return batches, None"


def _training_step(setup: Setup) -> Iterator[str]:
    lines = frameworks.before_step(setup, "self.state.global_step")
    if lines := lines + frameworks.own_gradients(setup):
        yield "def training_step(self, *arguments, **more):"
        yield from (*lines, "return super().training_step(*arguments, **more)")


def _compute_loss(setup: Setup) -> Iterator[str]:
    dtype, entered = setup.recipe.dtype, frameworks.contexts(setup)
    weighs, wraps = _weighs_batches(setup), _wraps_loss(setup)
    if not (entered or weighs or wraps or dtype != "float32"):
        return
    yield "def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):"
    if dtype != "float32":
        is_input = 'torch.is_tensor(x) and x.is_floating_point() and "label" not in key'
        cast = block(f"if {is_input}:", [f"inputs[key] = x.to(torch.{dtype})"])
        yield block("for key, x in list(inputs.items()):", [cast])
    usual = "return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)"
    lines = [usual]
    if weighs or wraps:
        loss = f"{'self.loss_fn' if wraps else 'super().compute_loss'}(model, inputs)"
        lines = [block("if return_outputs:  # in evaluation", [usual])]
        lines += ["share = self.count(inputs) / self.mean_count"] * weighs
        lines += [f"return {loss}" + ".float() * share" * weighs]
    yield from frameworks.within(entered, lines)


def _train(setup: Setup) -> Iterator[str]:
    if lines := frameworks.switch(setup, "self.optimizer", "eval"):
        yield "def train(self, *arguments, **more):"
        yield '"""Leaves the averaged weights in the model."""'
        yield from ("output = super().train(*arguments, **more)", *lines, "return output")


def _save(setup: Setup) -> Iterator[str]:
    if lines := frameworks.switch(setup, "self.optimizer", "eval"):
        yield "def save_model(self, *arguments, **more):"
        yield '"""Trainer evaluates the averaged weights, and would save the others."""'
        yield from (*lines, "super().save_model(*arguments, **more)")
