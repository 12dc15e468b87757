"""Running any torch code on fake tensors, which have shapes and take no memory.

They are plain CPU tensors over address space that nothing touches. Unlike torch's FakeTensor, they
pass type checks and can be wrapped by other subclasses, so bitsandbytes, peft, DDP and FSDP2 run
unchanged. An operator's outputs come from its meta kernel, once for each distinct call. Small
tensors that do not depend on the weights, such as tokens, masks and counters, keep real values.
"""

import gc
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C import DispatchKey
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.worker.estimate.calls import (
    PLAIN_TYPES,
    NeedsValuesError,
    OperatorCall,
    Output,
    call_of,
    outputs_of,
)
from optlab.worker.estimate.cpu import gloo_scratch
from optlab.worker.estimate.patching import patched
from optlab.worker.estimate.timeline import Block, Timeline

aten = torch.ops.aten

DEVICE = torch.device("cpu", 0)
"""Stands for the accelerator. A move to it is dispatched, though every tensor then says "cpu"."""

MOST_REAL_BYTES = 8 * 10**9
"""A run with values, which this machine must hold, is given up beyond this."""

_MOST_REAL_FLOATS = 2**16
_MOST_REAL_INDICES = 2**21
_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap has this flag from Python 3.13
_TORCH_FAKE = torch._C._TorchDispatchModeKey.FAKE
_STEP_PHASES = ("forward", "backward", "update")
_MOVES_NO_DATA = ("set_", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_NEVER_COMPUTED = ("_c10d", "bitsandbytes::int8_double_quant")  # they need other ranks, or CUDA


class _Operator(NamedTuple):
    moves_no_data: bool
    composite: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes to."""
    in_place: bool
    """It returns its first argument, or nothing."""


@cache
def _describe(func: Any) -> _Operator:
    schema, has = func._schema, torch._C._dispatch_has_kernel_for_dispatch_key
    name = func.overloadpacket.__name__
    written = tuple((i, x.name) for i, x in enumerate(schema.arguments) if x.is_write)
    reshapes = torch.Tag.inplace_view in func.tags and not name.startswith("resize")
    return _Operator(
        func.is_view
        or reshapes
        or name in _MOVES_NO_DATA
        or func.namespace in ("prim", "profiler"),
        func.namespace != "prim"
        and has(func.name(), "CompositeImplicitAutograd")
        and not has(func.name(), "CPU"),
        written,
        bool(written)
        and (not schema.returns or (name.endswith("_") and len(schema.returns) == 1))
        and not name.startswith("resize"),
    )


class FakeTensors(TorchDispatchMode):
    """Records every allocation in `timeline`. With `real`, it records and computes everything."""

    def __init__(
        self,
        scratch: Callable[[OperatorCall], Block | None] | None = None,
        *,
        real: bool = False,
        on_cpu: bool = False,
    ) -> None:
        """`scratch` gives a kernel's own buffers. With `on_cpu`, weights count from the start."""
        super().__init__()
        self.timeline, self.scratch, self.real, self.on_cpu = Timeline(), scratch, real, on_cpu
        self.parameters = 0
        """Of all the modules made so far."""
        self._loading = False
        self.guessed = False
        """A forward pass read a number that has no value."""
        self._space, self._start = mmap.mmap(-1, 1), 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import dynamo, which takes `plan` seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.real:
                stack.enter_context(register_module_parameter_registration_hook(self._drop_values))
                for name in ("tolist", "numpy"):  # these read memory without an operator
                    stack.enter_context(patched(Tensor, name, self._reader(name)))
            stack.enter_context(patched(UntypedStorage, "resize_", self._resizer()))
            stack.enter_context(patched(UntypedStorage, "size", _storage_size))
            if gc.isenabled():  # when it runs must not decide a peak
                gc.collect(0)
                gc.disable()
                stack.callback(gc.enable)
            with self:
                yield

    @contextmanager
    def loading_workload(self) -> Iterator[None]:
        """Inside, data is computed however large it is."""
        self._loading = True
        yield
        self._loading = False

    def block(self, tensor: Tensor) -> Block:
        if tensor.layout != torch.strided:
            if not self.real:
                raise NeedsValuesError("it uses sparse tensors")
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        storage = tensor.untyped_storage()
        return vars(storage).get("block") or self.timeline.attach(storage, has_values=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(_TORCH_FAKE):  # as DTensor works its shapes out
            return func(*args, **(kwargs or {}))
        if types and any(map(_is_wrapper, types)):
            return NotImplemented  # a subclass first unwraps its plain tensors
        kwargs, operator, timeline = kwargs or {}, _describe(func), self.timeline
        if operator.composite:  # which reaches a mode only under inference_mode
            with self:
                return func.decompose(*args, **kwargs)
        if operator.moves_no_data:
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            if self.on_cpu:
                timeline.borrow(gloo_scratch(func.name(), args))
            with self:  # the fake process group's own copies
                return func._op_dk(DispatchKey.CPU, *args, **kwargs)
        inputs, device = _tensors([*args, *kwargs.values()]), kwargs.get("device")
        if (device and device.type != "cpu") or not all(each.is_cpu for each in inputs):
            return func(*args, **kwargs)
        blocks = [self.block(each) for each in inputs]
        timeline.reused = None

        on_device = timeline.phase in _STEP_PHASES or device == DEVICE
        on_device, used = on_device or any(block.phase for block in blocks), blocks
        if func is aten._to_copy.default and device:
            only_moves = not self.on_cpu and kwargs.get("dtype") in (None, args[0].dtype)
            if only_moves and device == DEVICE and blocks[0].phase:
                return aten.alias(args[0])
            on_device = device == DEVICE if only_moves else on_device
            used = [] if device == DEVICE else blocks
        elif func is aten.copy_.default:
            used = blocks[:1]
        for block in used if on_device else ():
            if not block.phase:  # whatever meets a tensor on the device must have moved there
                timeline.allocate(block)

        call = call_of(func, args, kwargs)
        result, has_values = self._result(call, args, kwargs, inputs, blocks, on_device)
        for position, name in () if has_values else operator.written:
            for each in _tensors([args[position] if position < len(args) else kwargs.get(name)]):
                self.block(each).has_values = False
        for each in (result,) if type(result) is Tensor else _tensors([result]):
            if (block := self.block(each)) not in blocks:
                block.has_values = has_values
                if on_device:
                    timeline.allocate(block)
        if func is aten.add.Tensor and _accumulates(sys._getframe(1), args[0], result):
            timeline.reused = blocks[0]
        elif on_device and self.scratch and (scratch := self.scratch(call)):
            timeline.borrow(scratch)
        return result

    def _result(
        self,
        call: OperatorCall,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        blocks: list[Block],
        on_device: bool,
    ) -> tuple[Any, bool]:
        """What the operator returns, and whether that has true values."""
        func, operator = call.func, _describe(call.func)
        known = all(block.has_values for block in blocks)
        is_data = not on_device and (
            inputs or (self._loading and func is not aten.empty.memory_format)
        )
        if self.real and self.timeline.level > MOST_REAL_BYTES:
            raise MemoryError(f"a real run took more than {MOST_REAL_BYTES // 10**9} GB")
        if self.real or (known and (is_data or operator.written)):
            return func(*args, **kwargs), True
        if func is aten._local_scalar_dense.default:
            self._read(args[0])
            return func(*args, **kwargs), known
        if operator.in_place:
            if all(each.numel() == 1 for each in inputs):
                return func(*args, **kwargs), False
            return (args[0] if func._schema.returns else None), False
        if func is aten.equal.default and not known:
            return False, False
        if func is aten.index.Tensor and not known:
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
            call = call_of(func, args, kwargs)
        try:
            outputs = outputs_of(call)
        except NeedsValuesError:
            if known:
                return func(*args, **kwargs), True
            raise
        if _is_small(outputs, inputs) and not func.name().startswith(_NEVER_COMPUTED):
            # Arithmetic on single numbers goes on from their guesses, so that it stays consistent.
            pairs = zip(inputs, blocks, strict=True)
            if all(block.has_values or each.numel() == 1 for each, block in pairs):
                return func(*args, **kwargs), known
        return self._make(outputs, inputs, func), False

    def _make(self, output: Any, inputs: list[Tensor], func: Any) -> Any:
        if type(output) is not Output:
            many = isinstance(output, list | tuple)
            return type(output)(self._make(x, inputs, func) for x in output) if many else output
        shape, stride, dtype = output.layout
        if output.input is not None:  # an `out` argument, which may have to grow
            tensor = inputs[output.input]
            if tensor.shape != shape:
                tensor.data = self._make(output._replace(input=None), inputs, func)
            return tensor
        if output.size <= dtype.itemsize:
            return torch.full(shape, _guess(func.overloadpacket.__name__, inputs), dtype=dtype)
        # Storages overlap. They differ in their first address, by which code tells them apart.
        self._start += 64
        if (end := self._start + output.size) > len(self._space):
            self._space = mmap.mmap(-1, 2 * end, mmap.MAP_PRIVATE | _NO_RESERVE)
        count = output.size // dtype.itemsize
        flat = torch.frombuffer(self._space, dtype=dtype, count=count, offset=self._start)
        return flat.as_strided_(shape, stride)

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A mask with values, such as one of the labels, gives the shape of what it selects."""
        if index is not None and index.dtype == torch.bool and self.block(index).has_values:
            return index.nonzero(as_tuple=True)
        return (index,)

    def _read(self, tensor: Tensor) -> None:
        """Outside a forward pass, numbers such as norms and step sizes decide no shape."""
        if self.timeline.phase != "forward" or self.block(tensor).has_values:
            return
        if not tensor.is_floating_point():
            raise NeedsValuesError("its forward pass reads a condition or a count from a tensor")
        self.guessed = True

    def _reader(self, name: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        def read(tensor: Tensor, **options: Any) -> Any:
            if type(tensor) is Tensor and tensor.is_cpu:
                self._read(tensor)
            return original(tensor, **options)

        return read

    def _resizer(self) -> Callable[..., Any]:
        original = UntypedStorage.resize_

        def resize(storage: UntypedStorage, size: int) -> Any:
            """FSDP2 frees and restores gathered weights this way."""
            if "block" not in vars(storage):
                return original(storage, size)
            self.timeline.resize(storage, size)
            return storage

        return resize

    def _drop_values(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        if type(param) is not nn.Parameter or not param.is_cpu or self.timeline.phase != "build":
            return
        self.parameters += param.numel()
        self.block(param).has_values = False
        if param.numel() > _MOST_REAL_FLOATS and param.untyped_storage().resizable():
            param.data = torch.empty_like(param)  # it was loaded or drawn before it was registered
        self.block(param).role = "weight"
        if self.on_cpu:
            self.timeline.allocate(self.block(param))


def _is_wrapper(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _guess(operator: str, inputs: list[Tensor]) -> bool:
    """A single value from tensors that have none: they are finite, and not all zero."""
    if operator == "any":
        return inputs[0].dtype != torch.bool
    return "zeros" not in operator


def _storage_size(storage: UntypedStorage) -> int:
    return vars(storage)["block"].size if "block" in vars(storage) else storage.nbytes()


def _tensors(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if type(value) in PLAIN_TYPES:
            continue
        if isinstance(value, (list, tuple)):
            found += _tensors(value) if value and type(value[0]) is not int else ()
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _is_small(output: Any, inputs: list[Tensor]) -> bool:
    """Indices and masks also stay real for as long as they do not grow."""
    if type(output) is not Output:
        return not isinstance(output, list | tuple) or all(_is_small(x, inputs) for x in output)
    values = output.size // output.layout.dtype.itemsize
    if output.layout.dtype in _INDEX_TYPES:
        return values <= max(_MOST_REAL_INDICES, *(2 * each.numel() for each in inputs), 0)
    return values <= _MOST_REAL_FLOATS


def _accumulates(caller: Any, first: Tensor, result: Tensor) -> bool:
    """Autograd adds two gradients of one tensor in place, unless a dispatch mode is watching."""
    in_engine = caller.f_code.co_name == "_engine_run_backward"
    return in_engine and first._base is None and first.nbytes == result.nbytes
