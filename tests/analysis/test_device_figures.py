import csv
import io
import json

import pytest
from support.command import optlab
from support.results import cell, result, write

from optlab.schema.result import Memory, Timing

GB = 10**9


def folder(path, **cells):
    return write(path, [result(cell(label), **fields) for label, fields in cells.items()])


def rows(path):
    return {row["label"]: row for row in json.loads(optlab("report", path, "--format", "json")[1])}


def timing(**fields):
    return {"timing": Timing(step_seconds=0.01, samples_per_step=16, **fields)}


def memory(**gigabytes):
    return {"memory": Memory(**{f"{key}_bytes": GB * size for key, size in gigabytes.items()})}


def test_tflops_and_the_share_of_the_peak(tmp_path):
    row = rows(folder(tmp_path, a=timing(flops_per_step=2e12, matmul_flops_per_second=8e14)))["a"]
    assert (row["tflops_per_second"], row["matmul_peak_share"]) == pytest.approx((200, 0.25))


def test_every_format_says_which_cells_wait_for_the_host(tmp_path):
    folder(
        tmp_path,
        busy=timing(enqueue_seconds=0.002, host_bound_share=0.1),
        small=timing(enqueue_seconds=0.0099, host_bound_share=0.9),
        starved=timing(shares={"data": 0.6, "forward": 0.4}),
        eventless=timing(enqueue_seconds=0.01, host_data_seconds=0.005),
    )
    causes = {"busy": None, "small": "launches", "starved": "data", "eventless": "data"}
    assert {label: row["bound_by"] for label, row in rows(tmp_path).items()} == causes
    table = csv.DictReader(io.StringIO(optlab("report", tmp_path, "--format", "csv")[1]))
    assert {row["label"]: row["bound_by"] or None for row in table} == causes
    commands = [("report", "--format", name) for name in ("table", "markdown", "html")]
    for command, *options in [*commands, ("recommend",)]:
        text = " ".join(optlab(command, tmp_path, *options)[1].replace("\\", "").split())
        assert "Launch-bound: small." in text
        assert "Data-bound: " in text


@pytest.mark.parametrize(
    ("measured", "needed", "words"),
    [
        ({"peak": 4}, 4, "the peak of tensors in training"),
        ({"peak": 4, "eval_peak": 6}, 6, "tensors in training and evaluation"),
        ({"peak": 4, "reserved": 5}, 5, "without the CUDA context"),
        ({"peak": 4, "reserved": 5, "context": 1}, 6, "plus the CUDA context"),
        ({"peak": 4, "reserved": 5, "eval_reserved": 7, "context": 1}, 8, "evaluation, plus"),
        ({"peak": 4, "reserved": 5, "build_reserved": 9, "context": 1}, 10, "the build"),
        ({"peak": 8, "reserved": 5, "context": 1}, 8, "plus the CUDA context"),
    ],
)
def test_a_budget_is_compared_with_what_the_device_must_have(measured, needed, words, tmp_path):
    assert rows(folder(tmp_path, a=memory(**measured)))["a"]["needed_bytes"] == needed * GB

    def advice(budget):
        return json.loads(optlab("recommend", tmp_path, "--memory", budget, "--format", "json")[1])

    assert advice(f"{needed}GB")["winner"]
    assert words in advice(f"{needed}GB")["memory_figure"]
    assert not advice(f"{needed - 0.1}GB")["winner"]
