import pytest
import torch
from support.resumable import NET, Net, files, sitting
from support.trials import cell

from optlab.errors import InputError

GALORE = {"name": "q-galore", "int8_weights": True, "rank": 4, "target_modules": ["body"]}


def first_loss(result):
    return result.curves["val_loss"].values[0]


def kept(folder, steps=9, **axes):
    result = sitting(
        folder, train={"steps": steps, "keep_checkpoint": True, "save_every": 4}, **axes
    )
    assert files(folder) == ["final.rank-0.pt"]
    return result, str(folder / result.details["checkpoint"])


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({}, {"optimizer": "sgd"}),
        ({"optimizer": "schedulefree-adamw"}, {}),
        ({"optimizer": GALORE}, {}),
        ({"layers": "nf4", "adapter": "lora"},) * 2,
    ],
    ids=["plain", "averaged", "int8-weights", "qlora"],
)
def test_a_trial_starts_where_a_kept_checkpoint_was_evaluated(saved, loaded, tmp_path):
    finished, path = kept(tmp_path, **saved)
    again = sitting(None, train={"init_from": path}, **loaded)
    assert first_loss(again) == finished.val_loss != first_loss(finished)
    assert (again.status, len(again.losses)) == ("ok", 9)


def test_plain_weights_are_loaded_before_layers_are_quantized(tmp_path):
    finished, path = kept(tmp_path, 60, optimizer={"name": "adamw", "lr": 0.01})
    again = sitting(None, train={"init_from": path}, layers="int8", adapter="lora")
    gain = abs(first_loss(finished) - finished.val_loss)
    assert first_loss(again) == pytest.approx(finished.val_loss, abs=gain / 10)


@pytest.mark.parametrize("form", ["plain", "nested", "prefixed", "safetensors"])
def test_weights_files(form, tmp_path):
    weights = {key: torch.zeros_like(value) for key, value in Net().state_dict().items()}
    path = tmp_path / ("w.safetensors" if form == "safetensors" else "w.pt")
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(weights, path)
    elif form == "prefixed":
        torch.save({f"module._orig_mod.{key}": value for key, value in weights.items()}, path)
    else:
        torch.save({"model": weights, "epoch": 3} if form == "nested" else weights, path)
    uniform = float(torch.tensor(4.0).log())
    assert first_loss(sitting(None, train={"init_from": str(path)})) == pytest.approx(uniform)


def test_another_head_is_refused_unless_loading_is_not_strict(tmp_path):
    _, path = kept(tmp_path)
    wider = NET | {"classes": 6}
    refused = sitting(None, workload=wider, train={"init_from": path})
    assert refused.status == "invalid"
    assert "2 in another shape, such as head.weight" in refused.reason
    loose = sitting(None, workload=wider, train={"init_from": path, "init_strict": False})
    assert loose.details["init_from"]["misshapen"] == ["head.weight", "head.bias"]
    assert (loose.status, "took 9 tensors" in loose.notes[0]) == ("ok", True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [({"other": torch.ones(1)}, "no tensor"), ([1], "no state_dict"), (range(2), "more than")],
)
def test_a_file_that_gives_nothing_is_refused(content, cause, tmp_path):
    torch.save(content, tmp_path / "w.pt")
    result = sitting(None, train={"init_from": str(tmp_path / "w.pt"), "init_strict": False})
    assert (result.status, cause in result.reason) == ("invalid", True)


def test_ids_follow_the_weights_and_not_their_path_or_the_saving(tmp_path):
    def identity(**train):
        return cell(NET, train).id

    for name, content in {"a": "one", "b": "one", "c": "two"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (identity(init_from=str(tmp_path / name)) for name in "abc")
    assert a == b != c != identity()
    switches = {"save_on_oom": False, "save_on_interrupt": False, "keep_checkpoint": True}
    assert identity(save_every=3, **switches) == identity()
    with pytest.raises(InputError, match=r"train\.init_from: there is no file"):
        identity(init_from="absent.pt")
