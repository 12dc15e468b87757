"""The rules between traits, which decide the cells that can run.

Rules compare traits and never names, so a new technique is covered by declaring its own.
"""

from dataclasses import dataclass

from optlab.catalog.traits import Trait


@dataclass(frozen=True)
class Conflict:
    """Two incompatible traits. In the reason, `{a}` and `{b}` name their techniques."""

    a: Trait
    b: Trait
    reason: str


@dataclass(frozen=True)
class Requirement:
    """A trait that needs another, in cells that have `within`. `{a}` names its technique."""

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
        Trait.NEEDS_FP32_STATE,
        Trait.FP32_COPIES,
        "{a} keeps its statistics in the weights' dtype, and 16 bits are too few for them. Use "
        "bf16-mixed or bf16-master.",
        within=Trait.HALF_WEIGHTS,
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
    Conflict(
        Trait.INT8_WEIGHTS,
        Trait.DISTRIBUTED,
        "{a} with int8_weights replaces the weights after {b} has taken hold of them. Drop either.",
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
    Conflict(
        Trait.RELEASES_GRADIENTS,
        Trait.DISTRIBUTED,
        f"{_FREES}, before {{b}} has averaged it over the ranks. Drop either.",
    ),
    Conflict(
        Trait.PARTITIONS,
        Trait.NEEDS_MATRICES,
        "{a} gives each rank's optimizer a part of the weights; {b} works on whole matrices. Use "
        "ddp.",
    ),
    Requirement(
        Trait.NEEDS_MATRICES,
        Trait.GATHERS_MATRICES,
        "{a} works on whole matrices, and FSDP2 gives each rank's optimizer a part of the weights. "
        "Use ddp, or compact-muon.",
        within=Trait.DTENSORS,
    ),
    Conflict(
        Trait.SHARDS_WEIGHTS,
        Trait.PACKS_WEIGHTS,
        "{a} would cut the weights of {b} off from their quantization scales. Use ddp.",
    ),
    Conflict(
        Trait.DTENSORS,
        Trait.BITSANDBYTES,
        "{a} shards weights as DTensors, which the kernels of {b} do not take. Use compact-adamw, "
        "or ddp.",
    ),
    Conflict(
        Trait.DTENSORS,
        Trait.FLATTENS,
        "{a} shards each tensor separately; {b} with flatten joins them. Leave flatten out.",
    ),
    Conflict(
        Trait.PARTITIONS,
        Trait.ALL_GRADIENTS_FIRST,
        "{a} steps each rank's slice separately, so {b} would find a step size for each slice. "
        "Use ddp, or stage 0.",
    ),
    Conflict(
        Trait.PARTITIONS,
        Trait.FULL_EMBEDDING_STATE,
        "{a} hands the optimizer flat vectors, in which it cannot find the embedding of {b}. Drop "
        "either.",
    ),
    Conflict(
        Trait.PARTITIONS,
        Trait.SCHEDULE_FREE,
        "{a} hands the optimizer flat copies, so the averaged weights of {b} would never reach "
        "evaluation. Use ddp or fsdp2.",
    ),
    Conflict(
        Trait.ENGINE,
        Trait.FLATTENS,
        "{a} lays out the master weights itself, so flatten would do nothing for {b}. Leave "
        "flatten out.",
    ),
    Conflict(
        Trait.ENGINE,
        Trait.CASTS_FROZEN,
        "{a} casts all weights to one dtype; {b} with cast_frozen keeps two. Leave cast_frozen "
        "out.",
    ),
    Conflict(
        Trait.ENGINE,
        Trait.ONE_TENSOR_AT_A_TIME,
        "{a} keeps fp32 master weights, which {b} is meant to do without. Use fp16-master.",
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
    Requirement(
        Trait.SHARDS_WEIGHTS,
        Trait.DTENSORS,
        "{a} at stage 3 gathers the output layer's weight only while that layer runs, and chunked "
        "cross-entropy uses it later. Use stage 2, or fsdp2.",
        within=Trait.READS_HEAD_WEIGHT,
    ),
    Conflict(
        Trait.INFERENCE_ONLY,
        Trait.TRAINS,
        "{a} has no backward pass, so it cannot train. Compare it with measure: inference.",
    ),
)
