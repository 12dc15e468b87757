"""Whole training steps of a small GPT, with each technique of the catalog changed in turn.

The size suits a CPU. For a GPU, add `--optlab-set workload.size=medium`. Compilers and several
ranks take long to start, so they run with `-m slow`.
"""

import pytest

from optlab import catalog
from optlab.testing import benchmarks


def steps_of(name, **axes):
    return benchmarks(
        {
            "name": name,
            "workload": {"name": "gpt", "size": "tiny"},
            "train": {"steps": 25, "batch_size": 4, "eval_samples": 4},
            "vary": axes,
        }
    )


def every(*axes):
    return {axis: list(catalog.techniques(axis)) for axis in axes}


test_step = steps_of("training steps", **every("precision", "layers", "checkpointing", "update"))
test_lora_step = steps_of("LoRA steps", adapter="lora", layers=["plain", "int8", "nf4"])
test_embedding_step = steps_of(
    "8-bit steps", optimizer="adamw-8bit", layers=["plain", "bnb-embedding"]
)
test_compiled_step = pytest.mark.slow(steps_of("compiled steps", **every("compile")))
test_parallel_step = pytest.mark.slow(steps_of("parallel steps", **every("parallel")))
