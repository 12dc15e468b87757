"""The step of every optimizer in the catalog, alone, on the real gradients of a small GPT.

The size suits a CPU. For a GPU, add
`--optlab-set workload.size=medium --optlab-set workload.depth=6`.
"""

import pytest

from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.testing import benchmarks

OPTIMIZERS = catalog.techniques("optimizer")
COMPILING = [name for name, entry in OPTIMIZERS.items() if Trait.COMPILES_ITSELF in entry.traits]


def steps_of(names):
    return benchmarks(
        {
            "name": "optimizer steps",
            "workload": {"name": "gpt", "size": "small", "depth": 1, "context": 8},
            "measure": "optimizer-step",
            "train": {"steps": 30, "batch_size": 8},
            "matrix": {"optimizer": names},
        }
    )


test_step = steps_of([name for name in OPTIMIZERS if name not in COMPILING])
test_step_that_compiles = pytest.mark.slow(steps_of(COMPILING))
