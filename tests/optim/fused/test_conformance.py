import pytest
import torch
from support.fused import CPU_BACKENDS, SIX, VARIANTS, conform, require_backend


@pytest.mark.parametrize("name", SIX)
@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "torch"])
def test_every_back_end_conforms(name, backend):
    require_backend(backend)
    conform(name, backend, torch.bfloat16 if backend == "cpu-avx2" else torch.float32)


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - SIX.keys()))
def test_the_other_formats_conform(name):
    conform(name, "auto", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_triton_conforms(name):
    conform(name, "triton", torch.bfloat16, "cuda")
