"""Any language model or classifier from Hugging Face."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from optlab.data import corpus, examples, hub, image_folders, tokenizers
from optlab.data.prepare import corpus_of, tokenizer_of
from optlab.data.task import Inputs, inputs_of
from optlab.errors import InputError
from optlab.nn.roles import find_blocks
from optlab.workloads import hf_classifiers
from optlab.workloads.batches import ArrayDataset, TensorTuple, collate
from optlab.workloads.hf_model import auto_class, load_config, load_model
from optlab.workloads.masked import MaskedWindows
from optlab.workloads.records import NextTokens, Packed
from optlab.workloads.text import (
    SeparatePairs,
    Windows,
    count_targets,
    cross_entropy,
    next_token_workload,
    token_workload,
)
from optlab.workloads.workload import Workload

_PAD_MULTIPLE = 8
_MASK_PROBABILITY = 0.15


def build(**options: Any) -> Workload:
    """The catalog has already checked the options, and turned `size` into `context`."""
    found = hub.model(options["model"], options.get("revision"))
    trusted = options["trust_remote_code"]
    config = load_config(found, options.get("config") or {}, trust_remote_code=trusted)
    inputs = inputs_of(options)
    auto = auto_class(found, config, options.get("task"), images=inputs.form == "images")

    def make_model() -> Any:
        loading = {key: options[key] for key in ("pretrained", "attention", "trust_remote_code")}
        model = load_model(found, config, auto, **loading)
        if options.get("keep_logits"):
            model.register_forward_hook(_keep_logits)
        return model

    if inputs.form == "images":
        images, classes = image_folders.load(
            inputs.sources, found, config, trust_remote_code=trusted
        )
        numbers = hf_classifiers.number_classes(config, classes)
        return hf_classifiers.image_workload(make_model(), images, numbers)
    _require_positions(found.name, config, options["context"])
    on_data = _on_corpus if inputs.is_corpus else _on_records
    workload = on_data(found, config, inputs, make_model)
    assert isinstance(workload.train, ArrayDataset)
    workload.train.warning = inputs.warning
    return workload


def _on_corpus(
    found: hub.Snapshot, config: Any, inputs: Inputs, make_model: Callable[[], Any]
) -> Workload:
    options, context = inputs.options, inputs.options["context"]
    text = corpus_of(inputs, tokenizer := tokenizer_of(options, found))
    # Some tokenizers list special tokens that their model lacks and that text never contains.
    if text.vocab > getattr(config.get_text_config(), "vocab_size", text.vocab):
        largest = max(int(part.tokens.array.max(initial=0)) for part in (text.train, text.val))
        _require_token(found.name, config, largest)
    if options.get("task") == "masked":
        if isinstance(tokenizer, str):
            raise InputError(f"tokenizer: {tokenizer} has no mask token. Use the model's own.")
        text.require(context)
        loaded = tokenizers.Pretrained(tokenizer, trust_remote_code=options["trust_remote_code"])
        share = options.get("mask_probability", _MASK_PROBABILITY)
        train = MaskedWindows(text.train, context, loaded, share, overlap=True)
        val = MaskedWindows(text.val, context, loaded, share, overlap=False)
        model = make_model()
        workload = token_workload(model, train, val, find_blocks(model) or None, _masked_logits)
        return replace(workload, tokens=context)
    model = make_model()
    if config.is_encoder_decoder:
        return _seq2seq_workload(model, text, context)
    return next_token_workload(model, text, context, find_blocks(model) or None, _causal_logits)


def _on_records(
    found: hub.Snapshot, config: Any, inputs: Inputs, make_model: Callable[[], Any]
) -> Workload:
    options, context = inputs.options, inputs.options["context"]
    data = examples.load(inputs, tokenizer_of(options, found))
    _require_token(found.name, config, data.largest_id)
    multiple = options.get("pad_multiple", _PAD_MULTIPLE)
    if inputs.form == "labelled texts":
        numbers = hf_classifiers.number_classes(config, data.classes)
        return hf_classifiers.text_workload(make_model(), data, numbers, context, multiple)
    model = make_model()
    train, val = (NextTokens(part, context, multiple) for part in (data.train, data.val))
    if options.get("packing"):
        _require_separation(found.name, model)
        train = Packed(data.train, context)
    train.summary = data.summary
    return token_workload(model, train, val, find_blocks(model) or None, _causal_logits)


def _require_positions(name: str, config: Any, context: int) -> None:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if positions and (
        "roberta" in config.model_type or config.model_type in ("camembert", "mpnet")
    ):
        positions -= config.pad_token_id + 1  # they count positions from after the padding's
    if positions and 0 < positions < context:
        raise InputError(f"context is {context}, but {name} has {positions} positions. Lower it.")


def _require_token(name: str, config: Any, largest: int) -> None:
    if largest >= (rows := getattr(config.get_text_config(), "vocab_size", largest + 1)):
        raise InputError(
            f"the data holds token {largest}, but {name} has only {rows}. "
            "Use the model's own tokenizer."
        )


def _require_separation(name: str, model: Any) -> None:
    """transformers masks attention where positions restart, but not every model asks it to."""
    if is_in_torch_dispatch_mode() or model.device.type == "meta":
        return  # the weights have no values
    inputs, positions = (
        torch.tensor([[5, 6, 7, 8], [9, 10, 7, 8]]),
        torch.tensor([[0, 1, 0, 1]] * 2),
    )
    with torch.no_grad():
        first, second = _causal_logits(model.eval(), (inputs, positions, inputs))[:, 2:]
    model.train()
    if (first - second).norm() > 1e-4 * first.norm():
        raise InputError(f"{name}: lets packed records see each other. Turn packing off.")


def _keep_logits(model: Any, inputs: Any, outputs: Any) -> None:
    """Hold a training pass's logits until the next pass ends."""
    model.last_logits = outputs.logits.detach() if model.training else None


def _causal_logits(model: Any, batch: TensorTuple) -> Tensor:
    packed = {"position_ids": batch[1]} if len(batch) == 3 else {}
    return model(input_ids=batch[0], use_cache=False, **packed).logits


def _masked_logits(model: Any, batch: TensorTuple) -> Tensor:
    return model(input_ids=batch[0]).logits


def _seq2seq_workload(model: Any, text: corpus.Corpus, context: int) -> Workload:
    """Pairs give `(prompt, mask, completion)`. Text gives `(window, the next window)`."""
    text.require(2 * context)
    pairs = text.train.lengths is not None
    start = _start_token(model.config)

    def samples(part: corpus.TokenSplit, stride: int) -> SeparatePairs | Windows:
        if pairs:
            return SeparatePairs(part, context)
        return Windows(part, context, stride=stride, shift=context)

    def logits(model: Any, batch: TensorTuple) -> Tensor:
        return model(
            input_ids=batch[0],
            attention_mask=batch[1] if pairs else None,
            decoder_input_ids=F.pad(batch[-1][:, :-1].clamp(min=0), (1, 0), value=start),
            use_cache=False,
        ).logits

    def tokens(batch: TensorTuple) -> int:
        return int(batch[1].sum()) + count_targets(batch)

    return Workload(
        model,
        lambda model, batch: cross_entropy(logits(model, batch), batch[-1]),
        samples(text.train, 1),
        samples(text.val, 2 * context),
        count=count_targets if pairs else None,
        tokens=tokens if pairs else 2 * context,
        perplexity=True,
        predict=logits,
        collate=collate,
        blocks=find_blocks(model) or None,
    )


def _start_token(config: Any) -> int:
    for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        if (token := getattr(config, name, None)) is not None:
            return int(token)
    raise InputError("the model's config names no decoder_start_token_id")
