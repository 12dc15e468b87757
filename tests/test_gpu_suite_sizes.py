"""Each GPU suite gives a fast GPU work that takes longer than launching it does."""

from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from optlab import catalog
from optlab.targets import load_target

ROOT = Path(__file__).parents[1]
SUITES = sorted([*ROOT.glob("optlab/suites/*-gpu.yaml"), *ROOT.glob("bench/study/*-gpu.yaml")])
# What we size for: half of an H100's dense bf16 rate, and a slow host's time for an operator.
FLOPS_PER_SECOND, LAUNCH_SECONDS = 500e12, 10e-6
# From the config.json of EleutherAI/pythia-1b.
PYTHIA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 8}
HF = {"EleutherAI/pythia-1b": {"depth": 16, "vocab": 50304}}
ATEN = torch.ops.aten
ATTENTION = {
    ATEN._scaled_dot_product_flash_attention_for_cpu: lambda *x, **_: sdpa_flop_count(*x[:3]),
    ATEN._scaled_dot_product_flash_attention_for_cpu_backward: lambda *x, **_: (
        sdpa_backward_flop_count(*x[:4])
    ),
}


class Launches(TorchDispatchMode):
    """Operators that launch a kernel, and the matmuls and attention among them."""

    count = heavy = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.count += func.namespace == "aten" and not func.is_view and name != "_unsafe_view"
        self.heavy += name.endswith("mm") or "attention" in name
        return func(*args, **(kwargs or {}))


def model_and_input(workload, depth, batch_size):
    name = workload["name"]
    if name == "vit":  # on Fashion-MNIST
        shape = {key: workload[key] for key in ("heads", "width", "patch")}
        model = load_target("optlab.workloads.vit:ViT")
        images = torch.zeros(batch_size, 1, 28, 28)
        return model(shape=images.shape[1:], classes=10, depth=depth, **shape), images
    tokens = torch.zeros(batch_size, workload["context"], dtype=torch.int64)
    vocab = workload.get("vocab", 65)  # the fewest characters of any built-in text
    if name == "hf":
        transformers = pytest.importorskip("transformers")
        config = transformers.GPTNeoXConfig(num_hidden_layers=depth, vocab_size=vocab, **PYTHIA)
        model = transformers.GPTNeoXForCausalLM(config)
        return lambda x: model(x, use_cache=False).logits, tokens
    # Dropout is left out, since with it a CPU's attention is many operators and a GPU's is one.
    keys = ("heads", "width", "hidden", "tie", "bias", *["context"] * (name == "gpt"))
    model = load_target(f"optlab.workloads.{name}:{'GPT' if name == 'gpt' else 'Llama'}")
    shape = {key: workload[key] for key in keys if key in workload}
    return model(vocab=vocab, depth=depth, **shape), tokens


def counts(workload, depth, batch_size, trains):
    flops = FlopCounterMode(display=False, custom_mapping=ATTENTION)
    with FakeTensorMode():
        model, inputs = model_and_input(workload, depth, batch_size)
        with flops, Launches() as launches, torch.set_grad_enabled(trains):
            with torch.autocast("cpu", torch.bfloat16):
                output = model(inputs)
            if trains:
                output.float().log_softmax(-1).mean().backward()
    return torch.tensor([flops.get_total_flops(), launches.count, launches.heavy])


def read(path):
    suite = YAML(typ="safe").load(path)
    options = dict(suite["workload"])
    name = options.pop("name")
    workload = catalog.find("workload", name).checked(options) | {"name": name}
    return suite, workload | HF.get(workload.get("model"), {})


def work_over_launching(suite, workload):
    """For the forward and backward passes. Blocks are alike, so two depths give any depth."""
    batch_size, trains = suite["train"]["batch_size"], suite.get("measure") != "inference"
    one, two = (counts(workload, depth, batch_size, trains) for depth in (1, 2))
    flops, launches, heavy = (one + (workload["depth"] - 1) * (two - one)).tolist()
    if suite.get("matrix", {}).get("compile") == ["inductor"]:
        launches = 2 * heavy  # it fuses what lies between two of them
    return flops / FLOPS_PER_SECOND / (launches * LAUNCH_SECONDS)


@pytest.mark.parametrize("path", SUITES, ids=lambda path: path.stem)
def test_a_step_is_not_bound_by_launches(path):
    assert work_over_launching(*read(path)) >= 1


def test_a_small_model_is():
    workload = catalog.find("workload", "llama").checked({"size": "60m"}) | {"name": "llama"}
    assert work_over_launching({"train": {"batch_size": 16}}, workload) < 0.5


@pytest.mark.parametrize("path", SUITES, ids=lambda path: path.stem)
def test_a_large_vocabulary_is_aligned(path):
    """Half-precision matmuls are slower otherwise, and only inductor pads them."""
    assert read(path)[1].get("vocab", 0) % 64 == 0
