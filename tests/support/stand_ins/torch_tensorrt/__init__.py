"""A stand-in for Torch-TensorRT 2.13's torch.compile backend, with its silent fallbacks."""

import torch._dynamo

from torch_tensorrt.dynamo import backend, state

for _name in ("tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten"):
    torch._dynamo.register_backend(backend, name=_name)

__all__ = ["state"]
