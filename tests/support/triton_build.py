"""Compiling the fused optimizers' Triton kernels for a GPU that need not be present."""

import re
import subprocess

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optlab.optim.fused.batch import Kind
from optlab.optim.fused.cuda import backend, kernel
from optlab.optim.fused.rules import COEFFICIENTS, RULES


def _compile(function, types, constants, capability):
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    source = ASTSource(function, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target=target, options={"num_warps": backend.WARPS})


def compile_update(
    rule, capability, dtype, rounding="stochastic", bits=8, stride=1, grad=None, filters=False
):
    kind = Kind(torch.device("cuda"), dtype, grad or dtype, rounding, bits, stride, filters)
    types = {"rows": "*i64", "owners": "*i32", "owns": "*fp32", "c": "*fp32"}
    constants = backend.constants(rule, kind)
    if rule.sums:
        types["sums"] = "*fp32"
    else:
        constants["sums"] = None
    return _compile(kernel.update, types, constants, capability)


def compile_advance(rule, capability, skip):
    types = {"rows": "*i64", "count": "i32", "owns": "*fp32", "c": "*fp32"}
    types |= {"values": ("fp32",) * COEFFICIENTS, "log_beta1": "fp32", "log_beta2": "fp32"}
    constants = {"RULE": RULES.index(rule), "MOVES": rule.counts_step}
    if skip:
        types["skip"] = "*fp32"
    else:
        constants["skip"] = None
    return _compile(kernel.advance, types, constants, capability)


def machine_code(compiled, folder):
    """The kernel's instructions, and its use of registers and memory by name."""
    path = folder / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL|SHARED):(\d+)", text)}
    return re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)[^;]*;", text), usage
