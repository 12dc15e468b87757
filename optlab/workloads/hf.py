"""Any causal or sequence-to-sequence model from Hugging Face, on text."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from optlab.data import corpus, hub
from optlab.errors import InputError
from optlab.nn.roles import find_blocks
from optlab.workloads.batches import TensorTuple, collate
from optlab.workloads.hf_model import load_config, load_model
from optlab.workloads.text import (
    SeparatePairs,
    Windows,
    count_targets,
    cross_entropy,
    next_token_workload,
)
from optlab.workloads.workload import Workload


def build(
    *,
    size: str,
    model: str,
    context: int,
    pretrained: bool,
    attention: str,
    trust_remote_code: bool,
    keep_logits: bool = False,
    revision: str | None = None,
    config: Mapping[str, Any] | None = None,
    **data: Any,
) -> Workload:
    """The catalog has already turned `size` into the other options."""
    found = hub.model(model, revision)
    settings = load_config(found, config or {}, trust_remote_code=trust_remote_code)
    text = corpus.load(**{"tokenizer": found, **data}, trust_remote_code=trust_remote_code)
    _require_fit(found.name, settings.get_text_config(), text, context)
    net = load_model(
        found,
        settings,
        pretrained=pretrained,
        attention=attention,
        trust_remote_code=trust_remote_code,
    )
    if keep_logits:
        net.register_forward_hook(_keep_logits)
    if settings.is_encoder_decoder:
        return _seq2seq_workload(net, text, context)
    return next_token_workload(net, text, context, find_blocks(net) or None, _causal_logits)


def _require_fit(name: str, config: Any, text: corpus.Corpus, context: int) -> None:
    positions = getattr(config, "max_position_embeddings", None)
    if positions and 0 < positions < context:
        raise InputError(f"context is {context}, but {name} has {positions} positions. Lower it.")
    rows = getattr(config, "vocab_size", text.vocab)
    # Some tokenizers list special tokens that their model lacks and that text never contains.
    if text.vocab > rows:
        largest = max(int(part.tokens.array.max(initial=0)) for part in (text.train, text.val))
        if largest >= rows:
            raise InputError(
                f"the data holds token {largest}, but {name} has only {rows}. "
                "Use the model's own tokenizer."
            )


def _keep_logits(model: Any, inputs: Any, outputs: Any) -> None:
    """Hold a training pass's logits until the next pass ends."""
    model.last_logits = outputs.logits.detach() if model.training else None


def _causal_logits(model: Any, batch: TensorTuple) -> Tensor:
    return model(input_ids=batch[0], use_cache=False).logits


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
