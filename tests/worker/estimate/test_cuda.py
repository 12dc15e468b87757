"""Estimates for CUDA, beside figures that others measured and published."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.estimates import estimated, target

from optlab.plan.ladder import cells_to_estimate
from optlab.worker.estimate import cuda, trace
from optlab.worker.estimate.allocator import CachingAllocator
from optlab.worker.estimate.calls import call_of, outputs_of
from optlab.worker.estimate.peaks import estimate
from optlab.worker.estimate.timeline import Block

GIB, MIB = 2**30, 2**20
CUDA = target("cuda")
KEYS = (
    "model_type num_hidden_layers hidden_size num_attention_heads num_key_value_heads "
    "intermediate_size vocab_size tie_word_embeddings"
)
SHAPES = {
    "0.5B": ("qwen2", 24, 896, 14, 2, 4864, 151936, True),
    "1.5B": ("qwen2", 28, 1536, 12, 2, 8960, 151936, True),
    "3B": ("qwen2", 36, 2048, 16, 2, 11008, 151936, True),
    "7B": ("qwen2", 28, 3584, 28, 4, 18944, 152064, False),
    "Llama 3.2 3B": ("llama", 28, 3072, 24, 8, 8192, 128256, True),
}
LORA, QLORA = "matrix.precision=bf16-true", "matrix.layers=nf4"
# By Daoyuan Li (github.com/DaoyuanLi2816/can-i-finetune-this, commit 053ce9e, MIT), in GiB.
RTX_4080 = [
    ("0.5B", LORA, 1, 1024, True, 3.03, 3.79),
    ("1.5B", QLORA, 1, 1024, False, 9.34, 9.55),
    ("0.5B", QLORA, 1, 1024, True, 3.12, 3.30),
    ("0.5B", QLORA, 1, 2048, True, 5.52, 6.28),
    ("1.5B", QLORA, 1, 512, True, 2.79, 2.91),
    ("1.5B", QLORA, 1, 1024, True, 4.04, 4.36),
    ("1.5B", QLORA, 2, 1024, True, 6.53, 6.88),
    ("1.5B", QLORA, 1, 2048, True, 6.53, 7.10),
    ("1.5B", QLORA, 1, 4096, True, 11.51, 13.56),
    ("3B", QLORA, 1, 1024, True, 5.17, 5.54),
    ("7B", QLORA, 1, 1024, True, 10.00, 11.23),
]


def from_config(folder, model, *overrides):
    config = dict(zip(KEYS.split(), SHAPES[model], strict=True), max_position_embeddings=32768)
    (folder / "config.json").write_text(json.dumps(config))
    _, [cell] = cells_to_estimate(folder, overrides, lambda: CUDA, folder, lambda *_: ())
    return estimate(cell, CUDA)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    ("model", "method", "batch_size", "tokens", "recompute", "allocated", "reserved"),
    [*RTX_4080[:2], *(pytest.param(*row, marks=pytest.mark.slow) for row in RTX_4080[2:])],
)
def test_an_rtx_4080(tmp_path, model, method, batch_size, tokens, recompute, allocated, reserved):
    found = from_config(
        tmp_path,
        model,
        method,
        f"train.batch_size={batch_size}",
        f"workload.context={tokens}",
        "workload.keep_logits=true",
        f"matrix.checkpointing={recompute}",
        "matrix.optimizer=paged-adamw-8bit",
        "matrix.adapter={name: lora, rank: 16, targets: [q_proj, k_proj, v_proj, o_proj]}",
    )
    print(f"{found.peak_bytes / GIB:.2f} and {found.needed_bytes / GIB:.2f} GiB")
    assert found.peak_bytes / GIB == pytest.approx(allocated, rel=0.05)
    assert reserved <= found.needed_bytes / GIB <= 1.15 * reserved + 0.75


def test_torchtunes_a100(tmp_path):
    overrides = ("matrix.precision=bf16-true", "train.batch_size=2", "workload.context=4096")
    found = from_config(tmp_path, "Llama 3.2 3B", *overrides)
    assert found.peak_bytes / GIB == pytest.approx(60.0, rel=0.05)  # its README, commit bd2a0fc


def test_chunking_saves_the_logits_of_llama_1b():
    llama, train = {"name": "llama", "size": "3.2-1b"}, {"batch_size": 4}
    full, chunked = (
        estimated(llama, train, CUDA, precision="bf16-true", cross_entropy=kind)
        for kind in ("full", "chunked")
    )
    logits, head = 4 * 4 * 2048 * 128256, 4 * 128256 * 2048
    # Three fp32 copies shrink to an eighth, and the head's fp32 gradient comes early.
    saving = full.peak_bytes - chunked.peak_bytes
    assert saving == pytest.approx(3 * logits * 7 / 8 - head, rel=0.02)


def test_foreach_holds_a_temporary_as_large_as_the_weights():
    mlp = {"name": "mlp", "size": "large"}
    foreach, fused = (estimated(mlp, on=CUDA, optimizer=name) for name in ("adamw", "adamw-fused"))
    assert foreach.peak_phase == "update"
    assert foreach.peak_bytes - fused.peak_bytes == pytest.approx(fused.weight_bytes, rel=0.02)


def test_only_the_math_kernel_keeps_the_scores_and_dropout_keeps_bytes():
    gpt = {"name": "gpt", "size": "tiny", "context": 1024}

    def kept(**options):
        return estimated(gpt | options, on=CUDA, precision="bf16-true").activation_bytes

    layers, scores, stream = 2, 4 * 2 * 1024**2, 4 * 1024 * 64
    assert kept(attention="math") - kept() == pytest.approx(layers * 4 * scores, rel=0.1)
    assert kept(dropout=0.1) - kept() == pytest.approx((2 * layers + 1) * stream, rel=0.01)


def test_offloading_frees_each_blocks_input():
    gpt = {"name": "gpt", "size": "tiny", "depth": 8}
    kept, moved = (
        estimated(gpt, on=CUDA, checkpointing=name).activation_bytes
        for name in ("recompute", "offload")
    )
    assert kept - moved == 8 * (4 * 32 * 64 * 4)


def test_paged_state_counts_in_the_peak_and_not_in_the_need():
    mlp = {"name": "mlp", "size": "large"}
    with pytest.warns(match="Paged"):
        paged = estimated(mlp, on=CUDA, optimizer="paged-adamw-8bit")
    plain = estimated(mlp, on=CUDA, optimizer="adamw-8bit")
    assert paged.peak_bytes == plain.peak_bytes
    assert plain.needed_bytes - paged.needed_bytes == paged.paged_bytes > 0.8 * plain.state_bytes


def test_weights_in_host_memory_do_not_count():
    mlp = {"name": "mlp", "size": "large"}
    qlora = estimated(mlp, on=CUDA, layers="nf4", adapter="lora")
    assert qlora.weight_bytes < qlora.build_peak_bytes < qlora.parameters * 4 / 2
    averaged = estimated(mlp, on=CUDA, optimizer="schedulefree-sgd")
    assert averaged.eval_peak_bytes < averaged.state_bytes + 1.2 * averaged.weight_bytes


@pytest.mark.parametrize(("adapter", "kernel"), [("none", "double_quant"), ("lora", "scaled_mm")])
def test_int8_layers_take_cudas_kernels_during_a_trace_only(monkeypatch, adapter, kernel):
    from optlab.nn import bnb_layers

    operators = set()

    def scratch(call):
        operators.add(call.func.name())
        return cuda.scratch(call)

    monkeypatch.setattr(trace, "_SCRATCH", {"cuda": scratch})
    estimated({"name": "mlp", "size": "tiny"}, on=CUDA, layers="int8", adapter=adapter)
    assert f"bitsandbytes::int8_{kernel}" in operators
    assert bnb_layers.MatMul8bitFp is not bnb_layers.MatMul8bitLt


def test_autocast_follows_the_lists_in_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    for macro, ours in [("FP32", cuda.FP32_INPUTS), ("FP32_SET_OPT_DTYPE", cuda.FP32_OUTPUTS)]:
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        listed = {name.replace(", ", ".") for name in re.findall(r"_\((.*?)\)", body)}
        assert len(listed) > 5
        assert {name for name in listed if f"aten::{name}" not in on_cpu} <= set(ours.split())


def test_a_trace_leaves_torch_as_it_was():
    estimated({"name": "llama", "size": "tiny"}, on=CUDA, precision="bf16-mixed")
    x = torch.ones(2, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert x.softmax(1).dtype == torch.bfloat16
    assert torch.nn.functional.rms_norm(x, (4,)).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("sizes", "reserved"),
    [
        ([1, 1000], 2),  # small blocks share a segment
        ([2 * MIB, 9 * MIB], 20),
        ([11 * MIB], 12),
        ([40 * MIB, None, 15 * MIB, 25 * MIB], 40),  # a freed block is split
        ([40 * MIB, None, 15 * MIB, 25 * MIB, None, None, 40 * MIB], 40),  # and joins again
        ([20 * MIB, 20 * MIB, None, None, 40 * MIB], 80),  # but segments do not
    ],
)
def test_the_allocators_segments(sizes, reserved):
    allocator, live = CachingAllocator(), []
    for size in sizes:
        if size:
            live.append(Block(size))
            allocator.allocate(live[-1])
        else:
            allocator.free(live.pop(0))
    assert allocator.reserved == reserved * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_grouped_products_have_the_shape_of_the_real_ones(dtype):
    tokens, experts = torch.ones(24, 16, dtype=dtype), torch.ones(3, 16, 32, dtype=dtype)
    args = (tokens, experts, torch.tensor([8, 16, 24], dtype=torch.int32))
    grouped = torch.ops.aten._grouped_mm.default
    assert outputs_of(call_of(grouped, args, {})).size == grouped(*args).nbytes
