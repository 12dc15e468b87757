"""Objects of a notebook as targets: what their identity depends on, and what a trial gets."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support.cells import CELL, run_cell
from support.trials import trial

import optlab
from optlab.config.live_code import with_saved_objects
from optlab.config.suite import load_suite
from optlab.targets import load_saved


@pytest.fixture
def suite(tmp_path):
    return lambda workload, **keys: load_suite(
        with_saved_objects({"workload": workload, **keys}, tmp_path / "objects")
    )


@pytest.fixture
def identity(suite):
    return lambda value: suite(value).workloads[0].id


@pytest.mark.parametrize("name", ["make", "built"])
def test_running_a_cell_again_keeps_the_identity(identity, name):
    names = run_cell()
    first = identity(names[name])
    names["loss"](names["built"].model, next(iter(names["loader"]))).backward()
    names["unrelated"] = 1
    assert identity(names[name]) == first
    assert identity(run_cell("\n\n# moved down\n" + CELL)[name]) == first


@pytest.mark.parametrize("name", ["make", "built"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2.0", "SCALE = 2"),
        ("x.tanh() *", "x.tanh() +"),
        ("x.tanh()", "x.sin()"),
        ("power=2", "power=4"),
        ("output + 1", "output + 2"),
        ("width: int = 8", "width: int = 9"),
        ('"beta"', '"delta"'),
        ('"c"}', '"d"}'),
        ("data = T", "x[31, 3] += 1e-3; data = T"),
        ("TensorDataset(x,", "TensorDataset(x.view(torch.int32),"),
        ("TensorDataset(x,", "TensorDataset(x.view(4, 32).T,"),
        ("arange(4.0)", "arange(4.0)[::-1].copy()"),
        ("shuffle=True", "shuffle=False"),
    ],
)
def test_an_edit_to_anything_that_it_uses_changes_the_identity(identity, name, old, new):
    assert identity(run_cell(CELL.replace(old, new))[name]) != identity(run_cell()[name])


def test_weights_count_only_where_they_are_used(identity):
    names = run_cell()
    make, built = identity(names["make"]), identity(names["built"])
    names["built"].model.head.bias.data += 1
    assert identity(names["make"]) == make
    assert identity(names["built"]) != built


def test_the_identity_does_not_depend_on_the_hash_seed(tmp_path):
    script = """
import dataclasses, io, typing
from optlab.config.fingerprint import fingerprint
from optlab.config.pickling import Pickler
T = typing.TypeVar("T")
@dataclasses.dataclass(frozen=True)
class Word(typing.Generic[T]):
    text: str
WORDS = set("abcdefgh"), set(map(Word, "abcdefgh"))
print(fingerprint(lambda x: x in {"p", "q", "r", "s"} or WORDS, Pickler(io.BytesIO())))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": x}
        )
        for x in "12"
    }
    assert len(outputs) == 1


@pytest.mark.slow
def test_a_transformers_model_has_no_hash_of_this_process_in_its_identity(identity):
    config = pytest.importorskip("transformers").GenerationConfig(max_length=5)
    first = identity(lambda: config)
    config._original_object_hash = 1
    assert identity(lambda: config) == first
    config.max_length = 6
    assert identity(lambda: config) != first


def test_a_module_of_the_users_counts_by_its_file(identity, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_sizes.py").write_text("from my_widths import WIDTH\n")
    (tmp_path / "my_widths.py").write_text("WIDTH = 4\n")
    make = run_cell("import my_sizes\ndef make(): return my_sizes.WIDTH")["make"]
    first = identity(make)
    (tmp_path / "my_widths.py").write_text("WIDTH = 5\n")
    assert identity(make) != first


def test_a_constant_that_trials_would_not_see_gets_a_warning(suite, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_config.py").write_text("WIDTH = 4\nCALLS = 0\nCALLS += 1\n")
    names = run_cell("import my_config\nmy_config.WIDTH = 8\ndef make(): return my_config.WIDTH")
    with pytest.warns(UserWarning, match=r"my_config\.WIDTH is 8 here.*where it is 4") as caught:
        suite(names["make"])
    assert len(caught) == 1


CACHES = """
import functools, torch
WIDTH = 3

@functools.cache
def total(n): return n and n + total(n - 1)

class Data:
    @functools.cached_property
    def size(self): return total(4)

class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, grad: grad * 7)

def make():
    class Inner:
        width = WIDTH
    Double.apply(x := torch.ones((), requires_grad=True)).backward()
    return Data().size, Inner.width, x.grad.item()
"""


def test_caches_inner_classes_and_autograd_functions_travel(suite, identity):
    [choice] = suite(run_cell(CACHES)["make"]).workloads
    assert identity(run_cell(CACHES)["make"]) == choice.id
    for old, new in (("n + total", "n * total"), ("WIDTH = 3", "WIDTH = 4"), ("* 7", "* 8")):
        assert identity(run_cell(CACHES.replace(old, new))["make"]) != choice.id
    gc.collect()  # or cloudpickle would find the classes themselves, and rebuild none
    assert load_saved(choice.target)() == (10, 3, 7.0)


def test_options_keep_their_keys_and_numpy_scalars_label_their_cells(suite):
    def make(width, weights):
        return weights

    given = [{"target": make, "width": x, "weights": {0: 5.0}} for x in np.array([8, 16])]
    choices = suite(given).workloads
    assert [choice.label for choice in choices] == ["make width=8", "make width=16"]
    assert load_saved(choices[0].target)(**choices[0].options) == {0: 5.0}


def test_every_load_is_a_new_copy_in_which_views_share_memory(suite):
    whole = torch.arange(4096.0).bfloat16().view(64, 64)
    rows = list(whole)
    [choice] = suite(lambda: (whole, rows, torch.empty(0))).workloads
    assert os.path.getsize(choice.target.rpartition(":")[0]) < 4 * whole.nbytes
    copy, views, empty = load_saved(choice.target)()
    copy.zero_()
    assert not views[5].any()
    assert empty.shape == (0,)
    assert torch.equal(load_saved(choice.target)()[0], whole)


def test_options_go_by_the_signature_and_may_be_objects(suite):
    def make(data, width: int = 2):
        return data, width

    [choice] = suite({"target": make, "data": torch.ones(2), "width": 1e3}).workloads
    assert (choice.label, choice.options) == ("make", {"width": 1000})
    assert load_saved(choice.target)()[0].tolist() == [1, 1]
    with pytest.raises(optlab.InputError, match=r"widht: unknown key. Did you mean 'width'"):
        suite({"target": make, "widht": 3})


def test_an_installed_class_is_named_and_not_pickled(suite, tmp_path):
    optimizers = ["adamw", torch.optim.RAdam]
    made = suite("mlp", matrix={"optimizer": optimizers}, exclude=[{"optimizer": optimizers[1]}])
    assert made.axes["optimizer"][1].target == "torch.optim.radam:RAdam"
    assert not (tmp_path / "objects").exists()


def test_what_cannot_be_pickled_is_named(suite):
    names = run_cell("def helper(): return state\ndef make(): return helper()")
    names["state"] = {"guard": threading.Lock()}
    with pytest.raises(
        optlab.InputError, match=r"workload: make .* helper > state > guard .* lock"
    ):
        suite(names["make"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workload": torch.nn.Linear(1, 1)}, "needs a loss and data"),
        ({"workload": "__main__:absent"}, "does not define __main__:absent"),
        ({"matrix": {"optimizer": [torch.optim.SGD([torch.ones(1)])]}}, "Give the class, SGD"),
        ({"train": {"schedule": lambda step: 1}}, "train.schedule: must be a plain value"),
    ],
)
def test_an_object_in_the_wrong_place_is_refused(suite, keys, message):
    with pytest.raises(optlab.InputError, match=message):
        suite(**{"workload": "mlp"} | keys)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[10:], "is not an object that optlab saved"),
        (lambda data: data.replace(b"cpython-3", b"cpython-2"), "another version of Python"),
    ],
)
def test_a_saved_object_that_cannot_be_loaded_is_refused(suite, tmp_path, damage, message):
    [choice] = suite(lambda: None).workloads
    [path] = (tmp_path / "objects").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(optlab.InputError, match=message):
        load_suite({"workload": choice.target})


def test_a_built_model_starts_every_seed_from_its_own_weights(suite):
    names = run_cell()
    model, (x, y) = names["built"].model, names["data"][:]
    expected = (model(x) - y).square().mean().item()
    target, train = suite(names["built"]).workloads[0].target, {"batch_size": 2, "eval_samples": 32}
    results = [trial(target, train, seed=seed) for seed in (0, 1)]
    for result in results:
        assert result.curves["val_loss"].values[0] == pytest.approx(expected)
        assert any("same weights" in note for note in result.notes)
        assert any("not the DataLoader's 4" in note for note in result.notes)
    assert results[0].losses != results[1].losses


def test_a_trial_records_the_files_that_it_reads_but_not_its_pickle(suite, tmp_path):
    names = run_cell(CELL + "def read(): return make(float(path.read_text()))")
    names["path"] = tmp_path / "shift.txt"
    names["path"].write_text("1")
    result = trial(suite(names["read"]).workloads[0].target)
    assert result.status == "ok"
    assert [os.path.basename(path) for path in result.inputs] == ["shift.txt"]
