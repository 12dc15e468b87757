"""The reference workloads."""

from collections.abc import Iterator, Mapping
from typing import Any

from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.option import Option, Options
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait


def _count(help: str) -> Option:
    return Option("int", help=help, minimum=1)


_VAL_DATA = Option("str", help="Data to validate on, in place of a held-out part")
_TEXT = {
    "data": Option("str", "python-manual", "python-manual, shakespeare, or a file"),
    "val_data": _VAL_DATA,
    "tokenizer": Option("str", "char", "char, byte, or a Hugging Face name or folder"),
    "field": Option("str", help="The key of the text in JSON Lines, or the dataset in HDF5"),
    "prompt_field": Option("str", "prompt", "The key of a pair's prompt in JSON Lines"),
    "completion_field": Option("str", "completion", "The key of a pair's completion"),
    "token_dtype": Option(
        "str", "uint16", "The type of a .bin file", ("uint8", "uint16", "uint32", "int32", "int64")
    ),
    "context": _count("Tokens in a sample"),
}
# None has a default, since defaults are part of a trial's id.
_FINE_TUNING = {
    "task": Option(
        "str",
        help="What the model learns; causal or seq2seq, by its config, unless set",
        choices=("causal", "seq2seq", "classification", "masked"),
    ),
    "format": Option(
        "str",
        help="How records are read; by the first one's keys unless set",
        choices=("text", "pairs", "messages", "alpaca"),
    ),
    "messages_field": Option("str", help="The key of a chat; messages or conversations unless set"),
    "input_field": Option("str", help="The key of an Alpaca record's input; input unless set"),
    "label_field": Option("str", help="The key of a text's class; label unless set"),
    "pair_field": Option("str", help="The key of a classifier's second text"),
    "template": Option("str", help="The chat template: tokenizer, chatml or a Jinja file"),
    "loss_on": Option(
        "str", help="The tokens that count; assistant unless set", choices=("assistant", "all")
    ),
    "packing": Option("bool", help="Fill each sample with several whole records"),
    "pad_multiple": _count("Pad a batch to a multiple of this many tokens; 8 unless set"),
    "mask_probability": Option("float", help="For task: masked; 0.15 unless set", above=0, below=1),
    "subset": Option("str", help="The configuration of a Hugging Face data set"),
    "split": Option("str", help="Its split to train on, such as train[:1000]; train unless set"),
    "val_split": Option("str", help="Its split to validate on, in place of a held-out part"),
    "data_revision": Option("str", help="Its branch, tag or commit on the hub"),
}
_IMAGES = {
    "data": Option("str", "digits", "digits, fashion-mnist, or an .npz or HDF5 file"),
    "val_data": _VAL_DATA,
    "classes": _count("Outputs of the head; as many as the labels need unless set"),
}
_RESIZING = {
    "resolution": _count("Resize the images to this side"),
    "channels": _count("Repeat a grey image over this many channels"),
}
_VOCAB = _count("Rows of the embedding; as many as the data needs unless set")
_DROPOUT = Option("float", 0.0, "Dropout probability", below=1)
_ATTENTION = Option(
    "str", "auto", "The attention kernel", ("auto", "math", "flash", "efficient", "cudnn")
)
_STACK = {"depth": _count("Blocks"), "width": _count("Features of the residual stream")}
_TRANSFORMER = {**_STACK, "heads": _count("Attention heads"), "attention": _ATTENTION}


def _table(keys: str, rows: Mapping[str, tuple[Any, ...]], **shared: Any) -> dict[str, Options]:
    return {name: dict(zip(keys.split(), row, strict=True)) | shared for name, row in rows.items()}


_GPT_SIZES = _table(
    "depth heads width context",
    {"tiny": (2, 2, 64, 32), "small": (4, 4, 128, 64), "medium": (6, 6, 384, 256)},
) | _table(
    "depth heads width",
    {"124m": (12, 12, 768), "355m": (24, 16, 1024), "774m": (36, 20, 1280), "1.5b": (48, 25, 1600)},
    context=1024,
    vocab=50257,
    bias=True,
)
_LLAMA_SIZES = _table(
    "depth heads width context", {"tiny": (2, 2, 64, 32), "small": (4, 4, 128, 64)}
) | _table(
    "depth heads width",
    {
        "60m": (8, 8, 512),
        "130m": (12, 12, 768),
        "350m": (24, 16, 1024),
        "1b": (24, 32, 2048),
        "7b": (32, 32, 4096),
    },
    context=256,
    vocab=32000,
)
_LLAMA_SIZES["7b"] = {**_LLAMA_SIZES["7b"], "hidden": 11008}
_LLAMA_SIZES |= _table(
    "depth heads width hidden tie",
    {
        "3.2-1b": (16, 32, 2048, 8192, True),
        "3.2-3b": (28, 24, 3072, 8192, True),
        "3.1-8b": (32, 32, 4096, 14336, False),
        "3.1-70b": (80, 64, 8192, 28672, False),
        "3.1-405b": (126, 128, 16384, 53248, False),
    },
    kv_heads=8,
    rotary_base=500_000.0,
    context=2048,
    vocab=128256,
)
_IMAGENET = {"resolution": 224, "channels": 3, "classes": 1000}
_VIT_SIZES = _table(
    "depth heads width patch", {"tiny": (2, 2, 64, 4), "small": (4, 4, 128, 4)}
) | _table(
    "depth heads width patch",
    {
        "s16": (12, 6, 384, 16),
        "b16": (12, 12, 768, 16),
        "l16": (24, 16, 1024, 16),
        "h14": (32, 16, 1280, 14),
    },
    **_IMAGENET,
)
_RESNET_SIZES = _table(
    "stages width", {"tiny": ([1, 1], 16), "small": ([1, 1, 1], 16), "medium": ([2, 2, 2], 64)}
) | _table(
    "stages bottleneck",
    {"18": ([2, 2, 2, 2], False), "50": ([3, 4, 6, 3], True), "152": ([3, 8, 36, 3], True)},
    width=64,
    stem="imagenet",
    **_IMAGENET,
)
_MLP_SIZES = _table(
    "depth width",
    {
        "tiny": (2, 64),
        "small": (4, 128),
        "medium": (8, 1024),
        "large": (16, 2048),
        "huge": (24, 4096),
    },
)
_HF_SIZES = _table("context", {"tiny": (16,), "small": (64,), "medium": (256,), "large": (1024,)})

_TRANSFORMERS = package("transformers", 'pip install "torch-optlab[hf]"')


def _needs(options: Options) -> Iterator[Need | Trait]:
    if "quantized" in options:
        yield from (Trait.REPLACES_LINEARS, Trait.FREEZES_WEIGHTS, Trait.PACKS_WEIGHTS)
        yield package("bitsandbytes")
    files = (str(options.get(key, "")).lower() for key in ("data", "val_data"))
    if any(name.endswith((".h5", ".hdf5")) for name in files):
        yield package("h5py")
    if options.get("tokenizer", "char") not in ("char", "byte") and "model" not in options:
        yield _TRANSFORMERS
    kernel = options.get("attention", "auto")
    if kernel in ("efficient", "cudnn"):
        yield cuda(otherwise=f"attention: {kernel} exists only there.")
    elif kernel == "flash" and options.get("dropout"):
        yield cuda(otherwise="The CPU's flash attention has no dropout.")
    elif kernel != "auto":
        yield Need(_kernel_choice_unmet)


def _kernel_choice_unmet(host: Host) -> str | None:
    if host.device in ("cpu", "cuda"):
        return None
    return f"cannot choose its attention kernel on {host.device}. Set attention to auto."


def _heads_divide(options: Options) -> str | None:
    if options["width"] % options["heads"]:
        return f"width ({options['width']}) must be a multiple of heads ({options['heads']})"
    return None


def _heads_fit_rotary(options: Options) -> str | None:
    if options["width"] % (2 * options["heads"]):
        return (
            f"width ({options['width']}) must be a multiple of twice heads ({options['heads']}), "
            "since rotary positions turn features in pairs"
        )
    if options["heads"] % options.get("kv_heads", 1):
        return f"heads ({options['heads']}) must be a multiple of kv_heads ({options['kv_heads']})"
    return None


def _whole_stages(options: Options) -> str | None:
    if not options["stages"] or any(count % 1 for count in options["stages"]):
        return "stages must list a whole number of blocks for each stage, such as [2, 2, 2]"
    return None


def _masks_only_if_masked(options: Options) -> str | None:
    if "mask_probability" in options and options.get("task") != "masked":
        return "mask_probability needs task: masked"
    return None


def _workload(
    name: str,
    summary: str,
    sizes: Mapping[str, Options],
    options: Mapping[str, Option],
    *,
    locate: str,
    **rest: Any,
) -> Technique:
    size = Option("str", "small", "A named set of the other options", tuple(sizes))
    return Technique(
        axis="workload",
        name=name,
        summary=summary,
        target=f"optlab.workloads.{name}:build",
        options={"size": size, **options},
        sizes=sizes,
        when=_needs,
        locate=f"optlab.data.locate:{locate}",
        **rest,
    )


ENTRIES: tuple[Technique, ...] = (
    _workload(
        "gpt",
        "GPT-2 on text, with nanoGPT's recipe",
        _GPT_SIZES,
        {
            **_TEXT,
            **_TRANSFORMER,
            "vocab": _VOCAB,
            "dropout": _DROPOUT,
            "bias": Option("bool", False, "Biases in linears and norms"),
            "tie": Option("bool", True, "The head shares the embedding's weight"),
        },
        locate="text",
        validate=_heads_divide,
    ),
    _workload(
        "llama",
        "LLaMA on text, in the sizes of the GaLore paper and of Llama 3",
        _LLAMA_SIZES,
        {
            **_TEXT,
            **_TRANSFORMER,
            "vocab": _VOCAB,
            "hidden": _count("Features inside the MLP; 8/3 of width, rounded up, unless set"),
            "kv_heads": _count("Heads of keys and values, for grouped queries; heads unless set"),
            "rotary_base": Option("float", help="Of the rotary angles; 10,000 unless set", above=0),
            "tie": Option("bool", False, "The head shares the embedding's weight"),
        },
        locate="text",
        validate=_heads_fit_rotary,
    ),
    _workload(
        "vit",
        "A Vision Transformer on images",
        _VIT_SIZES,
        {
            **_IMAGES,
            **_RESIZING,
            **_TRANSFORMER,
            "patch": _count("The side of a patch"),
            "dropout": _DROPOUT,
        },
        locate="images",
        validate=_heads_divide,
    ),
    _workload(
        "resnet",
        "A ResNet with BatchNorm on images",
        _RESNET_SIZES,
        {
            **_IMAGES,
            **_RESIZING,
            "stages": Option("floats", help="Blocks in each stage", minimum=1),
            "width": _count("Channels of the first stage; each next one doubles them"),
            "bottleneck": Option("bool", False, "Blocks of three convolutions"),
            "stem": Option(
                "str",
                "plain",
                "Keeps, halves or quarters the side of an image",
                ("plain", "strided", "imagenet"),
            ),
        },
        locate="images",
        validate=_whole_stages,
    ),
    _workload(
        "mlp",
        "A residual perceptron on images",
        _MLP_SIZES,
        {**_IMAGES, **_STACK, "dropout": _DROPOUT},
        locate="images",
    ),
    _workload(
        "hf",
        "A language model or classifier from Hugging Face, on text, chats or images",
        _HF_SIZES,
        {
            **_TEXT,
            **_FINE_TUNING,
            "model": Option("str", "distilbert/distilgpt2", "A name on the hub, or a folder"),
            "revision": Option("str", help="A branch, tag or commit on the hub"),
            "pretrained": Option("bool", True, "Load its weights; otherwise start from its config"),
            "config": Option("mapping", help="Changes to its config, such as {n_layer: 2}"),
            "tokenizer": Option("str", help="char, byte, a name or a folder; its own unless set"),
            "attention": _ATTENTION,
            "trust_remote_code": Option("bool", False, "Run code that comes with the model"),
            "quantized": Option("str", help="Read from the checkpoint", choices=("4bit", "8bit")),
            "keep_logits": Option(
                "bool", help="Hold the logits through backward, as a loop that keeps outputs does"
            ),
        },
        locate="hf",
        needs=(_TRANSFORMERS,),
        validate=_masks_only_if_masked,
    ),
)
