"""Traits, and the rules between them that decide which cells can run.

Rules compare traits and never names, so a new technique is covered by declaring its own.
"""

from dataclasses import dataclass
from enum import StrEnum, auto


class Trait(StrEnum):
    # From the suite's `measure` and `train`.
    TRAINS = auto()
    """Runs backward passes."""
    CLIPS = auto()
    ACCUMULATES = auto()

    # Optimizers.
    ALL_GRADIENTS_FIRST = auto()
    """Sums over every gradient before it updates any parameter."""
    NEEDS_MATRICES = auto()
    LEARNING_RATE_FREE = auto()
    SCHEDULE_FREE = auto()
    LOW_BIT_STATE = auto()
    BITSANDBYTES = auto()
    COMPILES_ITSELF = auto()
    """Its first step runs torch.compile."""

    # Precision.
    SCALES_LOSS = auto()
    HALF_WEIGHTS = auto()
    """The model's weights are stored in bf16 or fp16."""
    FP16 = auto()
    FP32_COPIES = auto()
    """The optimizer works on fp32 copies of the weights, which a wrapper of ours keeps."""
    ONE_TENSOR_AT_A_TIME = auto()

    # Layers, updates and distribution.
    FREEZES_WEIGHTS = auto()
    ADAPTER = auto()
    REPLACES_LINEARS = auto()
    FP8_LINEARS = auto()
    DELAYED_SCALING = auto()
    TRAINS_QUANTIZED = auto()
    """Asks for quantized layers whose own weights train."""
    FULL_EMBEDDING_STATE = auto()
    """Asks bitsandbytes' optimizers to keep 32-bit state for the embeddings."""
    FREEZES_EMBEDDINGS = auto()
    CASTS_FROZEN = auto()
    RECOMPUTES = auto()
    RELEASES_GRADIENTS = auto()
    FLATTENS = auto()
    """The optimizer sees flat vectors in place of the model's tensors."""

    # Compilers.
    COMPILED = auto()
    INFERENCE_ONLY = auto()


@dataclass(frozen=True)
class Conflict:
    """Two traits that cannot meet. `{a}` and `{b}` in the reason name their holders."""

    a: Trait
    b: Trait
    reason: str


@dataclass(frozen=True)
class Requirement:
    """A trait that needs another, in cells that have `within`. `{a}` names its holder."""

    a: Trait
    needs: Trait
    reason: str
    within: Trait = Trait.TRAINS


_FREES = "{a} frees each gradient as it arrives"
_ASKS_32_BITS = "{a} asks bitsandbytes' own optimizers for 32-bit state for the embedding"

RULES: tuple[Conflict | Requirement, ...] = (
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.CLIPS,
        f"{_FREES}; {{b}} needs the norm of them all first. Set train.clip to 0, or drop {{a}}.",
    ),
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.ACCUMULATES,
        f"{_FREES}; {{b}} keeps them across micro-batches. Set it to 1, or drop {{a}}.",
    ),
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.SCALES_LOSS,
        f"{_FREES}; {{b}} must check them all for overflow before any update. Drop either.",
    ),
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.ALL_GRADIENTS_FIRST,
        f"{_FREES}; {{b}} needs every gradient before it updates. Drop either.",
    ),
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.COMPILED,
        f"{_FREES}; under {{b}} they all arrive together, so nothing is saved. Drop either.",
    ),
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.FLATTENS,
        f"{_FREES}; {{b}} joins them into flat vectors first. Drop either.",
    ),
    Conflict(
        Trait.ONE_TENSOR_AT_A_TIME,
        Trait.ALL_GRADIENTS_FIRST,
        "{a} holds one tensor at a time in fp32; {b} needs them all before it updates. "
        "Use fp16-master.",
    ),
    Conflict(
        Trait.FLATTENS,
        Trait.NEEDS_MATRICES,
        "{a} hands the optimizer flat vectors; {b} works on whole matrices. Drop either.",
    ),
    Requirement(
        Trait.FREEZES_WEIGHTS,
        Trait.ADAPTER,
        "{a} freezes the weights that it quantizes, so they would not train. Add adapter: lora.",
    ),
    Conflict(
        Trait.REPLACES_LINEARS,
        Trait.FP8_LINEARS,
        "{a} and {b} both replace the linear layers, and a layer can only be one. Drop either.",
    ),
    Conflict(
        Trait.DELAYED_SCALING,
        Trait.COMPILED,
        "{a} with delayed scaling does not support {b}. Set recipe to current.",
    ),
    Conflict(
        Trait.TRAINS_QUANTIZED,
        Trait.ADAPTER,
        "{a} is set to train its weights, and {b} freezes them. Leave trainable out, or drop {b}.",
    ),
    Conflict(
        Trait.CASTS_FROZEN,
        Trait.HALF_WEIGHTS,
        "{a} with cast_frozen keeps trainable weights in fp32; {b} stores them all in half. "
        "Use bf16-mixed or fp16-mixed.",
    ),
    Requirement(
        Trait.FULL_EMBEDDING_STATE,
        Trait.BITSANDBYTES,
        "{a} only changes the state of a bitsandbytes optimizer. Use one, such as adamw-8bit.",
    ),
    *(
        Conflict(Trait.FULL_EMBEDDING_STATE, trait, f"{_ASKS_32_BITS}; {cause}")
        for trait, cause in {
            Trait.NEEDS_MATRICES: "{b} does not read that request. Use adamw-8bit.",
            Trait.FP32_COPIES: "under {b} the optimizer gets copies in its place. Drop either.",
            Trait.FLATTENS: "{b} hands the optimizer flat vectors in its place. Drop either.",
            Trait.FREEZES_EMBEDDINGS: "{b} freezes it. Name it in modules_to_save, or drop either.",
        }.items()
    ),
    *(
        Requirement(trait, Trait.TRAINS, "{a} only acts in training. Drop it.", within=trait)
        for trait in (Trait.RECOMPUTES, Trait.FULL_EMBEDDING_STATE)
    ),
    Conflict(
        Trait.INFERENCE_ONLY,
        Trait.TRAINS,
        "{a} has no backward pass, so it cannot train. Compare it with measure: inference.",
    ),
)
