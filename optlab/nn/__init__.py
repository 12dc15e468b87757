"""Layers and model surgery for your own training code. They need torch and nothing of the harness.

bitsandbytes, peft, torchao and Transformer Engine are imported by the call that needs them.
"""

from optlab.nn.bitlinear import BitLinear
from optlab.nn.casting import cast_weights
from optlab.nn.checkpointing import checkpoint_blocks
from optlab.nn.cross_entropy import chunked_cross_entropy
from optlab.nn.deferred_logits import chunk_loss
from optlab.nn.fp8 import convert_fp8, convert_int8_matmuls, fp8_autocast
from optlab.nn.kbit import cast_trainable, prepare_kbit
from optlab.nn.lora import add_lora, lora_state_dict
from optlab.nn.modes import keeping_modes, start_training
from optlab.nn.qat import QATLinear, fake_quantize, set_qat_step
from optlab.nn.replace import convert_embedding, convert_linear, replace_embedding, replace_linear
from optlab.nn.roles import find_blocks, find_head, find_heads, find_roles
from optlab.nn.surgery import Replacement
from optlab.nn.weights import load_weights, read_weights

__all__ = [
    "BitLinear",
    "QATLinear",
    "Replacement",
    "add_lora",
    "cast_trainable",
    "cast_weights",
    "checkpoint_blocks",
    "chunk_loss",
    "chunked_cross_entropy",
    "convert_embedding",
    "convert_fp8",
    "convert_int8_matmuls",
    "convert_linear",
    "fake_quantize",
    "find_blocks",
    "find_head",
    "find_heads",
    "find_roles",
    "fp8_autocast",
    "keeping_modes",
    "load_weights",
    "lora_state_dict",
    "prepare_kbit",
    "read_weights",
    "replace_embedding",
    "replace_linear",
    "set_qat_step",
    "start_training",
]
