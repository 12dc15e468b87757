import json
import shutil
import subprocess
import sys

import pytest
from support.trials import cell, host

from optlab import catalog
from optlab.catalog.host import Host
from optlab.data import known
from optlab.data import locate as locating
from optlab.errors import InputError
from optlab.plan.rules import judge

TEXT = "the quick brown fox\n" * 50


def test_editing_changes_the_digest_and_moving_does_not(locate, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    options, digests = locate(data="a.txt")
    assert options["data"] == str(tmp_path / "a.txt")
    (tmp_path / "a.txt").rename(tmp_path / "b.md")
    assert locate(data="b.md")[1] == digests
    (tmp_path / "b.md").write_text(TEXT.replace("fox", "fax", 1))
    assert locate(data="b.md")[1] != digests


def test_another_pythons_manual_has_another_digest(locate, monkeypatch):
    digests = locate()[1]
    monkeypatch.setattr(known, "python_manual", lambda: TEXT)
    assert locate()[1].keys() == digests.keys() == {"data"}
    assert locate()[1] != digests


def test_locating_imports_no_torch():
    code = """
import sys, pathlib
from optlab import catalog
from optlab.targets import load_target
for name in ("gpt", "mlp"):
    entry = catalog.find("workload", name)
    load_target(entry.locate)(entry.with_defaults({}), pathlib.Path())
sys.exit(bool({"torch", "sklearn", "transformers"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt", {"data": "shakespear"}, "Did you mean 'shakespeare'"),
        ("gpt", {"data": "digits"}, "'digits' is not a built-in data set for this model"),
        ("gpt", {"data": "gone.txt"}, r"gone\.txt a file"),
        ("gpt", {"data": "."}, "is a folder"),
        ("gpt", {"vocab": 16}, "vocab is 16, but the data's tokens need"),
        ("gpt", {"tokenizer": "bytes"}, "Did you mean 'byte'"),
        ("mlp", {"classes": 5}, "classes is 5, but the labels need 10"),
        ("vit", {"patch": 3}, "patch is 3, which does not divide images of 8x8"),
    ],
)
def test_options_that_do_not_fit_the_data(locate, name, options, message):
    with pytest.raises(InputError, match=message):
        locate(name, **options)


def test_a_missing_extra_makes_the_cell_unavailable_and_the_suite_goes_on(
    locate, tmp_path, monkeypatch
):
    monkeypatch.setattr(locating, "_installed", lambda module: False)
    (tmp_path / "a.h5").write_text("never opened")
    cases = [("hf", {}, "[hf]"), ("gpt", {"tokenizer": "gpt2"}, "[hf]")]
    for name, given, remedy in [*cases, ("mlp", {"data": "a.h5"}, "pip install h5py")]:
        needs = catalog.find("workload", name).needs_with(locate(name, **given)[0])
        assert remedy in needs[0].unmet_reason(Host(device="cpu"))


@pytest.fixture
def model_folder(tmp_path):
    pytest.importorskip("transformers")
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


def test_a_model_folder_is_known_by_its_contents(locate, model_folder):
    options, digests = locate("hf", model="model")
    assert options["model"] == str(model_folder)
    moved = model_folder.rename(model_folder.with_name("moved"))
    (moved / "README.md").write_text("notes")
    assert locate("hf", model="moved")[1] == digests
    (moved / "model.safetensors").write_text("trained further")
    assert locate("hf", model="moved")[1] != digests


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", r"has no config\.json"),
        ("tokenizer.json", "holds no tokenizer"),
        ("model.safetensors", "holds no weights"),
    ],
)
def test_an_incomplete_model_folder(locate, model_folder, missing, message):
    (model_folder / missing).unlink()
    with pytest.raises(InputError, match=message):
        locate("hf", model="model")


def test_malformed_data_is_refused_before_a_models_tokenizer_loads(locate, model_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": 1}\n')
    with pytest.raises(InputError, match=r"a\.jsonl:2: 'text' must be text"):
        locate("hf", model="model", data="a.jsonl")


def test_offline_mode_uses_the_hubs_cache_or_says_so(locate, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(InputError, match="offline mode is on"):
        locate("hf", model="some/model")
    commit, repository = "a" * 40, tmp_path / "hub" / "models--some--model"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in ("config.json", "tokenizer.json"):
        (repository / "snapshots" / commit / name).write_text(json.dumps({}))
    options, _ = locate("hf", model="some/model")
    assert (options["model"], options["revision"]) == ("some/model", commit)


def test_weights_must_be_whole_and_no_pointers(locate, model_folder):
    (model_folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for shard in (1, 2):
        with pytest.raises(InputError, match="holds no weights"):
            locate("hf", model=str(model_folder))
        (model_folder / f"model-0000{shard}-of-00002.safetensors").write_text("weights")
    assert "model" in locate("hf", model=str(model_folder))[1]


def test_plan_knows_that_offline_weights_are_not_cached(model_folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--some--model", "a" * 40
    cached = shutil.copytree(model_folder, repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    workload = {"name": "hf", "model": "some/model", "revision": commit}
    assert judge(cell(workload), host()).status == "runnable"
    (cached / "model.safetensors").unlink()
    assert "lacks its weights" in judge(cell(workload), host()).reason
    assert judge(cell(workload | {"pretrained": False}), host()).status == "runnable"


@pytest.mark.parametrize(
    ("header", "form"),
    [("prompt,answer", "text"), ("instruction,reply", "text"), ("text,id", "csv")],
)
def test_a_csv_stays_text_unless_its_columns_fit(locate, model_folder, tmp_path, header, form):
    (tmp_path / "a.csv").write_text(f"{header}\n" + TEXT.replace(" fox", ",fox") * 4)
    digests = locate("hf", model=str(model_folder), data="a.csv", tokenizer="byte")[1]
    assert digests["data"].startswith(f"{form}:")
