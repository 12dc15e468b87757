"""What chunked cross-entropy and the watch on a trial's files add to a training step.

Run `pytest bench/test_workload_costs.py` on a quiet machine. Each test prints its ratio.
"""

import sys
import time
import timeit
from pathlib import Path

import pytest
import torch

import optlab.nn
from optlab.worker.process.input_watch import InputWatch
from optlab.workloads.gpt import GPT
from optlab.workloads.text import cross_entropy


def plain_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def stepper(device="cpu", *, chunked=False, batch, context, vocab=50_304, **shape):
    """A function that takes one AdamW step of a GPT and returns its seconds."""
    torch.manual_seed(0)
    model = GPT(vocab=vocab, context=context, heads=4, **shape).to(device)
    loss = optlab.nn.chunk_loss(model, plain_loss) if chunked else plain_loss
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(vocab, (2, batch, context), device=device)

    def step():
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            value = loss(model, tokens)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


TINY = {"batch": 16, "context": 64, "depth": 2, "width": 64, "vocab": 65}
SIZES = [
    pytest.param("cpu", {"batch": 4, "context": 128, "depth": 6, "width": 768}, 8, id="distilgpt2"),
    pytest.param(
        "cpu", {"batch": 8, "context": 128, "depth": 2, "width": 128}, 16, id="mostly-head"
    ),
    pytest.param("cpu", TINY, 200, id="tiny"),
    pytest.param(
        "cuda",
        {"batch": 8, "context": 1024, "depth": 12, "width": 768},
        30,
        marks=pytest.mark.gpu,
        id="gpt2-cuda",
    ),
]


@pytest.mark.parametrize(("device", "size", "rounds"), SIZES)
def test_chunked_cross_entropy(ratio_in_turns, device, size, rounds, capsys):
    full, chunked = (stepper(device, chunked=x, **size) for x in (0, 1))
    ratio = ratio_in_turns(chunked, full, rounds)
    with capsys.disabled():
        print(f"\n{device}, {size}: a chunked step takes {ratio:.2f} times as long as a full one")
    assert ratio < 1.15


def test_watching_files(ratio_in_turns, capsys):
    """An audit hook stays for good, so steps with and without it cannot take turns.

    Its cost is that of one audit event, such as `id` raises, times the events in a step.
    """
    step, events, counting = stepper(**TINY | {"batch": 2}), [], True
    with InputWatch().watching(str(Path.cwd())):
        share = ratio_in_turns(lambda: timeit.timeit("id(0)", number=5000) / 5000, step, 200)
        sys.addaudithook(lambda event, _: counting and events.append(event))
        step()
        counting = False
    with capsys.disabled():
        print(f"\nwatching files adds {share * len(events):.2%} to a tiny GPT's step")
    assert events
    assert not {"open", "import", "os.listdir", "os.scandir"} & set(events)  # which cost far more
    assert share * len(events) < 0.02
