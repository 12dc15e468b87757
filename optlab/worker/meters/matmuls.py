"""Watching which matrix multiplications run, and in which types."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.worker.meters.storage import dtype_name

# The position of the left operand; the right one follows it. MPS has a `linear` of its own.
_LINEAR = {
    **dict.fromkeys(("mm", "mv", "dot", "linear", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_int_mm", "scaled_int8_mm"), 0),
    **dict.fromkeys(("addmm", "addmv", "_addmm_activation"), 1),
}
_BATCHED = {"bmm": 0, "baddbmm": 1}
# The position of the weights; the input comes first.
_RECURRENT = {"mkldnn_rnn_layer": 1, "_cudnn_rnn": 1, "miopen_rnn": 1, "_lstm_mps": 2}


def multiply_adds(name: str, args: Any, output: Any) -> tuple[int, Tensor, Tensor] | None:
    """An operator's multiply-adds and its two operands, or None if it is no product."""
    if (left := _LINEAR.get(name, _BATCHED.get(name))) is not None:
        return output.numel() * args[left].shape[-1], args[left], args[left + 1]
    if name == "convolution":
        positions = args[0] if args[6] else output  # a transposed one spreads each input
        return positions.numel() * args[1][0].numel(), args[0], args[1]
    if name in _RECURRENT:
        weights = args[_RECURRENT[name]]
        weight: Tensor = weights if isinstance(weights, Tensor) else weights[0]
        return args[0].numel() * weight.shape[0], args[0], weight
    return None


class MatmulWatch(TorchDispatchMode):
    """Counts multiply-adds by operand dtype, as the kernels get them after autocast."""

    def __init__(self) -> None:
        super().__init__()
        self.linear: Counter[str] = Counter()
        """Linear, convolutional and recurrent layers."""
        self.batched: Counter[str] = Counter()
        """Batched products. Attention's math kernel does these in fp32 whatever it is given."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if product := multiply_adds(name, args, output):
            work, left, _ = product
            (self.batched if name in _BATCHED else self.linear)[dtype_name(left.dtype)] += work
        return output

    def shares(self) -> dict[str, float]:
        """Each dtype's share of the layers' work, or of the batched products if there is none."""
        work = +self.linear or +self.batched
        return {dtype: amount / work.total() for dtype, amount in work.most_common()}
