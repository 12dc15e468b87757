"""BitNet b1.58's ternary linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlab.nn.qat import straight_through

_FLOOR = 1e-5


class BitLinear(nn.Linear):
    """A linear layer with ternary weights and 8-bit activations (Ma et al., arXiv 2402.17764).

    With g the mean of |W| over the matrix, and s = 127 / max |x| over each token:

        y = (clamp(round(x s), -128, 127) / s) @ (g clamp(round(W / g), -1, 1)).T + bias

    Gradients pass through both quantizers unchanged. The stored weight and the matmul stay in
    floating point, so training saves neither memory nor time: the layer shows what ternary weights
    cost in loss. `norm=True` puts an RMSNorm without parameters before the activations' quantizer.

    >>> layer = BitLinear(4, 1, bias=False)
    >>> layer.weight.data = torch.tensor([[0.9, -0.1, 0.4, -0.6]])
    >>> layer.quantized_weight().tolist()
    [[0.5, 0.0, 0.5, -0.5]]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm: bool = False,
        eps: float = 1e-6,
    ) -> None:
        if not eps > 0:
            raise ValueError(f"eps must be positive, not {eps!r}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.norm = norm
        self.eps = eps

    def quantized_weight(self) -> Tensor:
        """The weight that the matmul uses."""
        weight = self.weight.detach().float()
        scale = weight.abs().mean().clamp(min=_FLOOR)
        return straight_through(self.weight, (weight / scale).round().clamp(-1, 1) * scale)

    def quantized_input(self, x: Tensor) -> Tensor:
        """The activations that the matmul uses."""
        if self.norm:
            x = F.rms_norm(x.float(), (self.in_features,), eps=self.eps).to(x.dtype)
        values = x.detach().float()
        scale = 127 / values.abs().amax(-1, keepdim=True).clamp(min=_FLOOR)
        return straight_through(x, (values * scale).round().clamp(-128, 127) / scale)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(self.quantized_input(input), self.quantized_weight(), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, norm={self.norm}"
