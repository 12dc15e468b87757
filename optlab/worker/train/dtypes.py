"""Which tensors are cast: the weights, and beyond them only what the workload cannot run without.

A half-precision layer needs half-precision inputs, but a regression's targets must not be rounded
with them. Only running the workload shows which tensor is which.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor, nn

from optlab.catalog.traits import Trait
from optlab.nn.casting import cast_weights, kept_in_fp32, main_dtype
from optlab.worker.meters.storage import dtype_name
from optlab.worker.process.outcome import is_out_of_memory
from optlab.worker.train.placement import move_after_cast
from optlab.worker.train.run import Run, map_tensors

_MOST_ATTEMPTS = 24
_MODEL = "model"


def cast_model(run: Run, dtype: torch.dtype) -> None:
    """Cast the model's weights and move it to the device."""
    if (built_in := main_dtype(run.model)) not in (torch.float32, dtype):
        _note(run, f"The model was built in {dtype_name(built_in)}", dtype)
    if run.device.type == "mps":  # which has no float64
        run.model.float()
    cast_weights(run.model, dtype)
    if run.has(Trait.SHARDS_WEIGHTS) and (kept := kept_in_fp32(run.model, dtype)):
        for param in (each for each in run.model.parameters() if id(each) in kept):
            param.data = param.data.to(dtype)
        run.recorder.notes.append(
            f"The model asks to keep some weights in float32. Sharding needs one dtype in a block, "
            f"so they are in {dtype_name(dtype)} too."
        )
    move_after_cast(run)
    run.weight_dtype = dtype
    named = (*run.model.named_parameters(), *run.model.named_buffers())
    run.uncast = {
        name: tensor
        for name, tensor in named
        if tensor.is_floating_point() and tensor.dtype not in (dtype, torch.float32)
    }


def choose_casts(run: Run, batch: Any) -> None:
    """Find the fewest tensors that must be cast for the workload to run on such a batch.

    It runs nothing where all are in the weights' dtype. Call it inside `preserving_state`.
    """
    new: list[Any] = []

    def collect(path: str, tensor: Tensor) -> Tensor:
        key = (path, tensor.dtype, run.weight_dtype)
        if tensor.is_floating_point() and tensor.dtype != key[2] and key not in run.casts:
            new.append(key)
        return tensor

    map_tensors(collect, batch)
    uncast = run.uncast
    originals = {name: tensor.data for name, tensor in uncast.items()}
    if not (candidates := new + [_MODEL] * bool(uncast)):
        return

    def choose(chosen: tuple[Any, ...]) -> None:
        run.casts |= {key: key in chosen for key in new}
        for name, data in originals.items():
            uncast[name].data = data.to(run.weight_dtype) if _MODEL in chosen else data

    subsets = (each for size in range(len(candidates)) for each in combinations(candidates, size))
    try:
        for chosen in islice(subsets, _MOST_ATTEMPTS):
            choose(chosen)
            if _runs(run, batch):
                break
        else:  # If it fails with everything cast too, the caller's own pass will say why.
            choose(chosen := tuple(candidates))
    except Exception:  # out of memory, after which the caller may try a smaller batch
        choose(())
        run.casts = {key: cast for key, cast in run.casts.items() if key not in new}
        raise
    run.uncast = {}
    rounded = [f"batch{key[0]}" for key in new if key in chosen and key[1] == torch.float64]
    rounded += [name for name, data in originals.items() if data.dtype != uncast[name].dtype]
    if rounded:
        names = ", ".join(rounded[:3]) + ", ..." * (len(rounded) > 3)
        _note(run, f"The workload does not run with {names} as given", run.weight_dtype)


def _note(run: Run, cause: str, dtype: torch.dtype) -> None:
    note = f"{cause}, so that was cast to {dtype_name(dtype)}."
    if note not in run.recorder.notes:
        run.recorder.notes.append(note)


def _runs(run: Run, batch: Any, *, sparing: bool = True) -> bool:
    zeros = torch.autograd.graph.saved_tensors_hooks(_zeros_like, lambda zeros: zeros)
    try:
        data = map_tensors(lambda path, tensor: tensor.clone(), run.place(batch))
        with run.eagerly(), _watching_layers(run) as last_output:
            # Some losses, such as Huber's, only fail in backward, so go back as far as the model.
            # Zeros stand in for the activations, which may not fit without checkpointing.
            with zeros if sparing else nullcontext(), run.entering("forward_context"):
                loss = run.objective(data)
            if run.trains and last_output and loss.requires_grad:
                torch.autograd.grad(loss, last_output, allow_unused=True)
            if run.trains and run.workload.metrics:
                with torch.no_grad(), run.entering("forward_context"):
                    run.objective(run.place(batch), run.workload.metrics)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        refuses_hooks = sparing and "saved tensor hooks" in str(error)  # as torch.func does
        return refuses_hooks and _runs(run, batch, sparing=False)
    return True


def _zeros_like(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.detach()
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


@contextmanager
def _watching_layers(run: Run) -> Iterator[list[Tensor]]:
    """Gives a list that holds the latest output of any layer that needs a gradient."""
    last: list[Tensor] = []

    def hook(module: Any, args: tuple[Any, ...], output: Any) -> None:
        # A real tensor has raised by now. A fake one, in an estimate, is silently promoted.
        strict = type(module) is nn.Linear and not torch.is_autocast_enabled(run.device.type)
        if strict and args and args[0].dtype != module.weight.dtype:
            raise TypeError("a linear layer got an input of another dtype")
        if isinstance(output, Tensor) and output.requires_grad and module._parameters:
            last[:] = [output]

    with ExitStack() as hooks:
        for module in run.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook))
        yield last
