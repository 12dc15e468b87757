"""Watching which matrix multiplications run, and in which types."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.worker.meters.storage import dtype_name

# The position of the left operand; the right one follows it.
_LINEAR = {"mm": 0, "addmm": 1, "mv": 0, "addmv": 1, "dot": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0}
_BATCHED = {"bmm": 0, "baddbmm": 1}
_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn")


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
        if name in _LINEAR or name in _BATCHED:
            left = args[(_LINEAR | _BATCHED)[name]]
            counter = self.linear if name in _LINEAR else self.batched
            counter[dtype_name(left.dtype)] += output.numel() * left.shape[-1]
        elif name == "convolution":
            self.linear[dtype_name(args[0].dtype)] += output.numel() * args[1][0].numel()
        elif name in _RECURRENT:
            weight: Tensor = args[1] if isinstance(args[1], Tensor) else args[1][0]
            self.linear[dtype_name(args[0].dtype)] += args[0].numel() * weight.shape[0]
        return output

    def shares(self) -> dict[str, float]:
        """Each dtype's share of the layers' work, or of the batched products if there is none."""
        work = +self.linear or +self.batched
        return {dtype: amount / work.total() for dtype, amount in work.most_common()}
