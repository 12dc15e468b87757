"""Quantization-aware training: floating-point arithmetic on values rounded to an integer grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROUNDINGS = ("nearest", "stochastic")


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded` with the gradient of `x`."""
    # The usual x + (rounded - x).detach() lands beside the grid, visibly so in half precision.
    return rounded.to(x.dtype) + (x - x.detach())


def fake_quantize(
    x: Tensor, bits: int = 8, *, group_size: int | None = None, rounding: str = "nearest"
) -> Tensor:
    """Round to a symmetric grid, with a straight-through gradient.

    Each group of `group_size` values along the last dimension (each row, by default) has the step
    max |x| / (2^(bits - 1) - 1). A row that does not divide evenly ends in a shorter group.
    """
    _check(bits=bits, group_size=group_size, rounding=rounding)
    length = x.shape[-1]
    size = min(group_size or length, length)
    levels = 2 ** (bits - 1) - 1
    values = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    groups = F.pad(values, (0, -length % size)).unflatten(-1, (-1, size))
    step = (groups.abs().amax(-1, keepdim=True) / levels).clamp(min=torch.finfo().tiny)
    codes = groups / step
    codes = codes.round() if rounding == "nearest" else (codes + torch.rand_like(codes)).floor()
    return straight_through(x, (codes.clamp(-levels, levels) * step).flatten(-2)[..., :length])


class QATLinear(nn.Linear):
    """A linear layer that trains on fake-quantized weights and activations.

    Weights are rounded to `bits` in groups of `group_size` inputs (None: one group per output).
    Activations are rounded per token to `activation_bits`, which defaults to `bits`; 0 leaves
    them alone. Stochastic rounding applies in training only, so that evaluation is repeatable.
    Weights stay in floating point: nothing is saved during training.

    With `start_step`, the layer is a plain one until that many updates are done. A layer cannot
    tell updates from micro-batches or recomputation, so call `set_qat_step` before each update.
    """

    started: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int = 8,
        activation_bits: int | None = None,
        group_size: int | None = 64,
        rounding: str = "nearest",
        start_step: int = 0,
    ) -> None:
        _check(bits=bits, group_size=group_size, rounding=rounding)
        if activation_bits not in (None, 0, *range(2, 17)):
            raise ValueError(f"activation_bits must be 0, or 2 to 16, not {activation_bits!r}")
        if not isinstance(start_step, int) or start_step < 0:
            raise ValueError(f"start_step must be a whole number, 0 or more, not {start_step!r}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.bits = bits
        self.activation_bits = bits if activation_bits is None else int(activation_bits)
        self.group_size = group_size
        self.rounding = rounding
        self.start_step = start_step
        self.knows_step = False

    def set_step(self, step: int) -> None:
        """Tell the layer how many updates are done."""
        if not self.start_step:
            return
        if not self.knows_step:
            # A tensor, because a Python flag would make a compiled model recompile at the start.
            flag = torch.zeros((), dtype=torch.uint8, device=self.weight.device)
            self.register_buffer("started", flag, persistent=False)
            self.knows_step = True
        self.started.fill_(step >= self.start_step)

    def quantized_weight(self) -> Tensor:
        """The weight that the matmul uses."""
        return self._round(self.weight, self.bits, self.group_size)

    def quantized_input(self, x: Tensor) -> Tensor:
        """The activations that the matmul uses."""
        return self._round(x, self.activation_bits, None) if self.activation_bits else x

    def forward(self, input: Tensor) -> Tensor:
        if self.start_step and self.training and not self.knows_step:
            raise RuntimeError(
                f"start_step={self.start_step} needs the count of updates: "
                "call optlab.nn.set_qat_step(model, step) before each one"
            )
        return F.linear(self.quantized_input(input), self.quantized_weight(), self.bias)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bits={self.bits}, activation_bits={self.activation_bits}, "
            f"group_size={self.group_size}, rounding={self.rounding}, start_step={self.start_step}"
        )

    def _round(self, x: Tensor, bits: int, group_size: int | None) -> Tensor:
        rounding = self.rounding if self.training else "nearest"
        rounded = fake_quantize(x, bits, group_size=group_size, rounding=rounding)
        return torch.where(self.started.bool(), rounded, x) if self.knows_step else rounded


def set_qat_step(model: nn.Module, step: int) -> None:
    """Tell every QATLinear in the model how many updates are done."""
    for module in model.modules():
        if isinstance(module, QATLinear):
            module.set_step(step)


def _check(*, bits: int, group_size: int | None, rounding: str) -> None:
    if not isinstance(bits, int) or not 2 <= bits <= 16:
        raise ValueError(f"bits must be a whole number from 2 to 16, not {bits!r}")
    if group_size is not None and (not isinstance(group_size, int) or group_size < 1):
        raise ValueError(f"group_size must be a positive whole number or None, not {group_size!r}")
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
