"""The traits that techniques declare, and that the compatibility rules compare."""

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
    GATHERS_MATRICES = auto()
    """Puts the shards of a DTensor together where it needs a whole matrix."""
    NEEDS_FP32_STATE = auto()
    """Its state takes the dtype of the weights that it gets, and does not work in 16 bits."""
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
    FP32_COPIES = auto()
    """The optimizer works on fp32 copies of the weights, which a wrapper of ours keeps."""
    ONE_TENSOR_AT_A_TIME = auto()

    # Layers, updates and distribution.
    FREEZES_WEIGHTS = auto()
    ADAPTER = auto()
    REPLACES_LINEARS = auto()
    FP8_LINEARS = auto()
    """The precision swaps in linear layers that multiply in FP8 or int8."""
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
    READS_HEAD_WEIGHT = auto()
    """Uses the output layer's weight in the loss, after that layer has returned."""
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
