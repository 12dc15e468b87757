"""Small models and loops for the tests of the optimizer wrappers."""

import io

import torch
from torch import nn

from optlab.optim import DynamicLossScaler, InBackward, MasterWeights, MemoryEfficientFP16


def scaler(init_scale=256.0, scale_window=3):
    return DynamicLossScaler(init_scale, scale_window)


# Name: the weights' dtype, and a function of (params, make_optimizer).
WRAPPERS = {
    "bf16-master": (torch.bfloat16, MasterWeights),
    "fp16-master": (torch.float16, lambda p, make: MasterWeights(p, make, scaler())),
    "fp16-flat": (torch.float16, lambda p, make: MasterWeights(p, make, scaler(), flatten=True)),
    "fp16-lean": (torch.float16, lambda p, make: MemoryEfficientFP16(p, make, scaler())),
    "in-backward": (torch.float32, InBackward),
}


def weight(values, dtype=torch.float16):
    return nn.Parameter(torch.as_tensor(values, dtype=torch.float32).to(dtype))


def linear_loss(param, gradient):
    """A loss whose gradient is `gradient`."""
    return (param.float() * torch.as_tensor(gradient)).sum()


def mlp(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(dtype)


def mlp_loss(model, step=0):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(step))
    return (model(x.to(model[0].weight.dtype)).float() - x[:, :4]).square().mean()


def update(optimizer, loss):
    optimizer.zero_grad()
    getattr(optimizer, "backward", torch.Tensor.backward)(loss)
    optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(first, second):
    torch.testing.assert_close(list(first), list(second), rtol=0, atol=0)


def regression(width=32, depth=2):
    """A workload of equal square layers, whose weights outweigh its activations."""
    from optlab import Workload

    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    inputs = torch.randn(64, width)
    data = torch.utils.data.TensorDataset(inputs, inputs.tanh() / 2)
    return Workload(
        nn.Sequential(*blocks),
        lambda model, batch: (model(batch[0]).float() - batch[1]).square().mean(),
        data,
        data,
    )
