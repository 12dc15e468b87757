"""The Triton back end without a GPU: run in the interpreter, and compiled for A100 and H100."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from optlab.optim.fused import rules
from optlab.optim.fused.batch import Batch, Kind

pytest.importorskip("triton")

from support.triton_build import compile_advance, compile_update, machine_code

from optlab.optim.fused.cuda.backend import TritonLauncher

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_in_the_interpreter(marks):
    file = Path(__file__).with_name("interpreted.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, file]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


def check_machine_code(folder, rule, capability, dtype, read, written, **options):
    """`read` and `written` are the bytes of an element that a full tile moves 16 at a time."""
    compiled = compile_update(rule, capability, dtype, **options)
    instructions, usage = machine_code(compiled, folder)
    per_thread = 16 if rule.storage in ("momentum", "adam") else 8
    for operation, expected in (("LDG", read), ("STG", written)):
        wide = sum(name.startswith(operation) and ".128" in name for name in instructions)
        assert 16 * wide == expected * per_thread, operation
    assert usage["STACK"] == usage["LOCAL"] == 0
    assert not any(name.startswith(("LDL", "STL")) for name in instructions)
    assert usage["REG"] <= 128
    assert ".address_size 64" in compiled.asm["ptx"]


@pytest.mark.parametrize(
    ("rule", "capability", "dtype", "read", "written"),
    [
        (rules.ADAMW, 80, BF16, 6, 4),
        (rules.ADAMW, 90, BF16, 6, 4),
        (rules.LION, 90, FP16, 5, 3),
        (rules.PRODIGY_ESTIMATE, 80, FP32, 16, 4),
        (rules.DADAPT_ADAM, 90, FP32, 20, 16),
        (rules.MUON_MOMENTUM, 80, BF16, 3, 3),
        (rules.MUON_APPLY, 90, BF16, 4, 2),
    ],
)
def test_compiles_to_16_byte_accesses_without_spills(
    rule, capability, dtype, read, written, tmp_path
):
    check_machine_code(tmp_path, rule, capability, dtype, read, written)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("rule", "dtype", "read", "written", "options"),
    [
        (rules.SQUARES, BF16, 2, 0, {}),
        (rules.SGD, BF16, 4, 2, {"rounding": "nearest"}),
        (rules.SGD_MOMENTUM, FP32, 9, 5, {}),
        (rules.ADAMW, FP32, 10, 6, {}),
        (rules.ADAMW, FP16, 7, 5, {"rounding": "correction"}),
        # A thread's sixteen 4-bit codes are one 8-byte access, which is not counted.
        (rules.ADAMW, BF16, 4, 2, {"bits": 4}),
        (rules.LION, BF16, 4, 2, {"bits": 4}),
        (rules.PRODIGY_ESTIMATE, FP32, 8, 4, {"stride": 11}),
        (rules.PRODIGY_RMS, FP32, 12, 8, {}),
        (rules.PRODIGY_ADAM, BF16, 12, 10, {}),
        (rules.SCHEDULE_FREE, FP32, 16, 12, {}),
        (rules.MUON_MOMENTUM, BF16, 5, 3, {"grad": FP32}),
        (rules.MUON_APPLY, FP32, 6, 4, {"grad": BF16}),
    ],
)
def test_the_other_kernels_compile_likewise(
    rule, capability, dtype, read, written, options, tmp_path
):
    check_machine_code(tmp_path, rule, capability, dtype, read, written, **options)


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.slow)])
def test_the_kernel_for_channels_last_compiles(capability, tmp_path):
    check_machine_code(tmp_path, rules.ADAMW, capability, BF16, 0, 0, filters=True)


@pytest.mark.parametrize(("capability", "skip"), [(80, True), (90, False)])
def test_the_step_counter_compiles(capability, skip, tmp_path):
    _, usage = machine_code(compile_advance(rules.ADAMW, capability, skip), tmp_path)
    assert usage["LOCAL"] == 0


def test_no_table_is_built_during_a_capture(monkeypatch):
    # Its upload would be recorded and never run, and later steps would follow garbage.
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    kind = Kind(torch.device("cuda", 0), BF16, BF16, "nearest", 8, 1)
    with pytest.raises(RuntimeError, match="same arguments"):
        TritonLauncher(rules.SQUARES, Batch(kind, [4], [0], [{}]))
