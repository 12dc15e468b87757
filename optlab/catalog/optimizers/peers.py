"""Other libraries' low-bit AdamW, to compare ours with. None is installed by default."""

import math

from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.optimizers.options import adam
from optlab.catalog.option import Option
from optlab.catalog.technique import OptimizerTechnique, TensorShape, copies
from optlab.catalog.traits import Trait


def _compiler(host: Host) -> str | None:
    if host.device == "cpu" and not host.compiler:
        return "compiles its step, which needs a C++ compiler. Install g++, or set CXX."
    return None


def _torchao(bits: int, block_size: int) -> OptimizerTechnique:
    def state_bytes(tensor: TensorShape) -> int:
        block = tensor.group["block_size"]
        if tensor.numel < 4096 or tensor.numel % block:
            return copies(2)(tensor)
        # Each moment has codes, an fp32 scale for each block, and its own table of code values.
        return 2 * (tensor.numel * bits // 8 + 4 * (tensor.numel // block) + 4 * 2**bits)

    return OptimizerTechnique(
        name=f"torchao-adamw-{bits}bit",
        variant_of="adamw",
        summary=f"torchao's {bits}-bit AdamW, which compiles at its first step",
        factory=f"torchao.optim:AdamW{bits}bit",
        options=adam()
        | {
            "block_size": Option("int", block_size, "values that share a scale", minimum=2),
            "bf16_stochastic_round": Option("bool", help="round bf16 weights stochastically"),
        },
        shared_options=("block_size", "bf16_stochastic_round"),
        traits=(Trait.LOW_BIT_STATE, Trait.COMPILES_ITSELF),
        needs=(package("torchao", "pip install 'torch-optlab[ao]'"), Need(_compiler)),
        aliases=(f"adamw-torch-{bits}bit",),
        state_bytes=state_bytes,
    )


def _flash_bytes(tensor: TensorShape) -> int:
    """Two moments with an fp16 scale for every 32 values, and the weights' correction term."""
    correction = max(tensor.group["master_weight_bits"] // 8 - tensor.element_size, 0)
    return (2 + correction) * tensor.numel + 4 * math.ceil(tensor.numel / 32)


ENTRIES = (
    _torchao(8, 256),
    _torchao(4, 128),
    OptimizerTechnique(
        name="flash-adamw",
        variant_of="adamw",
        summary="FlashOptim's AdamW: 8-bit state, and a correction term for 16-bit weights",
        factory="optlab.optim.flash:flash_adamw",
        options=adam()
        | {"master_weight_bits": Option("int", 24, "16 has no correction", choices=(16, 24, 32))},
        shared_options=("master_weight_bits",),
        traits=(Trait.LOW_BIT_STATE,),
        needs=(package("flashoptim"), cuda(otherwise="It has no kernel for other devices.")),
        aliases=("flashoptim",),
        state_bytes=_flash_bytes,
    ),
)
