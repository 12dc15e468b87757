"""Hugging Face classifiers of texts and of images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor

from optlab.data.examples import Examples
from optlab.data.images import ImageSet
from optlab.nn.roles import find_blocks
from optlab.workloads.batches import TensorTuple
from optlab.workloads.images import Images, classifying
from optlab.workloads.records import LabelledTexts
from optlab.workloads.workload import Workload


def number_classes(config: Any, classes: list[str]) -> list[int]:
    """Each class's output. Unless the config already has these classes, it is given them."""
    known = {str(name).lower(): int(at) for at, name in (config.id2label or {}).items()}
    config.problem_type = "single_label_classification"
    if len({name.lower() for name in classes}) == len(classes) and known.keys() >= {
        name.lower() for name in classes
    }:
        return [known[name.lower()] for name in classes]
    numeric = all(name.removeprefix("-").isdecimal() for name in classes)
    ordered = sorted(classes, key=int if numeric else str)
    config.id2label = dict(enumerate(ordered))
    config.label2id = {name: at for at, name in enumerate(ordered)}
    return [config.label2id[name] for name in classes]


def text_workload(
    model: Any, data: Examples, numbers: list[int], context: int, multiple: int
) -> Workload:
    """Batches are `(inputs, mask, token types, labels)`."""
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = data.pad  # by which a decoder finds a text's last token
    typed = "token_type_ids" in signature(model.forward).parameters
    typed = typed and getattr(config, "type_vocab_size", 0) > 1
    train, val = (
        LabelledTexts(part, context, multiple, config.pad_token_id, numbers)
        for part in (data.train, data.val)
    )
    train.summary = data.summary
    workload = _classifying(model, train, val, partial(_text_logits, typed))
    return replace(workload, tokens=lambda batch: int(batch[1].sum()))


def image_workload(model: Any, images: ImageSet, numbers: list[int]) -> Workload:
    """Batches are `(images, labels)`."""
    train, val = (Images(images, part, numbers) for part in (images.train, images.val))
    return _classifying(model, train, val, lambda model, batch: model(pixel_values=batch[0]).logits)


def _text_logits(typed: bool, model: Any, batch: TensorTuple) -> Tensor:
    types = {"token_type_ids": batch[2]} if typed else {}
    return model(input_ids=batch[0], attention_mask=batch[1], **types).logits


def _classifying(model: Any, train: Any, val: Any, logits: Callable[..., Tensor]) -> Workload:
    return classifying(model, train, val, find_blocks(model) or None, logits)
