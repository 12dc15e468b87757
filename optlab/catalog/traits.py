"""Traits, and the rules between them that decide which cells can run.

Rules compare traits and never names, so a new technique is covered by declaring its own.
"""

from dataclasses import dataclass
from enum import StrEnum, auto


class Trait(StrEnum):
    # From the suite's `measure` and `train`.
    TRAINS = auto()
    """Runs backward passes."""
    STEP_ALONE = auto()
    """Times the optimizer's step, and not the passes before it."""
    CLIPS = auto()
    ACCUMULATES = auto()

    # Optimizers.
    ALL_GRADIENTS_FIRST = auto()
    """Sums over every gradient before it updates any parameter."""
    SUMS_OVER_RANKS = auto()
    """Those sums cover every shard of a DTensor."""
    NEEDS_MATRICES = auto()
    LEARNING_RATE_FREE = auto()
    SCHEDULE_FREE = auto()
    LOW_BIT_STATE = auto()
    BITSANDBYTES = auto()
    COMPILES_ITSELF = auto()
    """Its first step runs torch.compile."""
    INT8_WEIGHTS = auto()
    """Stores the weights that it trains in int8."""

    # Precision.
    AUTOCASTS = auto()
    PASSES_ONLY = auto()
    """Changes the forward and backward passes, and nothing that the optimizer's step sees."""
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
    READS_RAW_WEIGHTS = auto()
    """Its kernels read a weight's memory directly, so a tensor subclass is never decoded."""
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
    PACKS_WEIGHTS = auto()
    """Its weights are bitsandbytes' parameters, with scales that belong to the whole tensor."""
    DISTRIBUTED = auto()
    SHARDS_STATE = auto()
    """Each rank's optimizer updates a part of the weights."""
    SHARDS_WEIGHTS = auto()
    DTENSORS = auto()
    PARTITIONS = auto()
    """Each rank steps a slice of one flat vector per group, one group at a time."""
    ENGINE = auto()
    """A library's engine owns the master weights, the loss scale and the step."""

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
        Trait.CASTS_FROZEN,
        Trait.AUTOCASTS,
        "{a} with cast_frozen stores frozen weights in the autocast type, and this precision has "
        "none. Use bf16-mixed or fp16-mixed.",
        within=Trait.CASTS_FROZEN,
    ),
    Conflict(
        Trait.INT8_WEIGHTS,
        Trait.FP32_COPIES,
        "{a} with int8_weights updates the stored int8 weights; under {b} it would get fp32 "
        "copies in their place. Drop either.",
    ),
    Conflict(
        Trait.INT8_WEIGHTS,
        Trait.READS_RAW_WEIGHTS,
        "{a} with int8_weights needs layers that decode them; those of {b} read a weight's "
        "memory directly. Drop either.",
    ),
    *(
        Conflict(
            trait,
            Trait.STEP_ALONE,
            "{a} changes the forward and backward passes, which {b} does not time. "
            "Drop it, or use measure: train.",
        )
        for trait in (Trait.PASSES_ONLY, Trait.REPLACES_LINEARS, Trait.FP8_LINEARS)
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
    *(
        Conflict(a, b, reason)
        for (a, b), reason in {
            (Trait.RELEASES_GRADIENTS, Trait.DISTRIBUTED): f"{_FREES}, before {{b}} has averaged "
            "it over the ranks. Drop either.",
            (Trait.SHARDS_STATE, Trait.NEEDS_MATRICES): "{a} gives each rank's optimizer a part of "
            "the weights; {b} works on whole matrices. Use ddp.",
            (Trait.SHARDS_WEIGHTS, Trait.PACKS_WEIGHTS): "{a} would cut the weights of {b} off "
            "from their quantization scales. Use ddp.",
            (Trait.DTENSORS, Trait.BITSANDBYTES): "{a} shards weights as DTensors, which the "
            "kernels of {b} do not take. Use compact-adamw, or ddp.",
            (Trait.DTENSORS, Trait.FLATTENS): "{a} shards each tensor apart; {b} with flatten "
            "joins them. Leave flatten out.",
            (Trait.PARTITIONS, Trait.ALL_GRADIENTS_FIRST): "{a} steps each rank's slice of each "
            "group apart, so {b} would find a step size for each. Use ddp, or stage 0.",
            (Trait.PARTITIONS, Trait.FULL_EMBEDDING_STATE): "{a} hands the optimizer flat vectors, "
            "in which it cannot find the embedding of {b}. Drop either.",
            (Trait.PARTITIONS, Trait.SCHEDULE_FREE): "{a} hands the optimizer flat copies, so the "
            "averaged weights of {b} would never reach evaluation. Use ddp or fsdp2.",
            (Trait.ENGINE, Trait.FLATTENS): "{a} lays out the master weights itself, so flatten "
            "would do nothing for {b}. Leave flatten out.",
            (Trait.ENGINE, Trait.CASTS_FROZEN): "{a} casts all weights to one dtype; {b} with "
            "cast_frozen keeps two. Leave cast_frozen out.",
            (Trait.ENGINE, Trait.ONE_TENSOR_AT_A_TIME): "{a} keeps fp32 master weights, which {b} "
            "is meant to do without. Use fp16-master.",
        }.items()
    ),
    Requirement(
        Trait.ALL_GRADIENTS_FIRST,
        Trait.SUMS_OVER_RANKS,
        "{a} does not sum over the shards of other ranks, so their step sizes would drift apart. "
        "Use prodigy-fused or dadapt-adamw-fused, or ddp.",
        within=Trait.DTENSORS,
    ),
    Requirement(
        Trait.HALF_WEIGHTS,
        Trait.FP32_COPIES,
        "{a} has no master weights, and DeepSpeed keeps them for half precision. Use bf16-master.",
        within=Trait.ENGINE,
    ),
    Requirement(
        Trait.SCALES_LOSS,
        Trait.HALF_WEIGHTS,
        "{a} steps through torch's GradScaler, and DeepSpeed takes the step. Use fp16-master.",
        within=Trait.ENGINE,
    ),
    Conflict(
        Trait.INFERENCE_ONLY,
        Trait.TRAINS,
        "{a} has no backward pass, so it cannot train. Compare it with measure: inference.",
    ),
)
