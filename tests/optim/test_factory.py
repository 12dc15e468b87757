import copy

import pytest
import torch
from torch import nn

from optlab import catalog
from optlab.catalog import plugins
from optlab.optim import create, lr_factor


def model():
    torch.manual_seed(0)
    parts = {
        "embed": nn.Embedding(8, 4),
        "hidden": nn.Linear(4, 4),
        "norm": nn.LayerNorm((3, 4)),
        "head": nn.Linear(4, 2),
    }
    return nn.ModuleDict(parts)


def test_biases_and_norms_take_no_decay():
    net = model()
    before = copy.deepcopy(net.state_dict())
    optimizer = create("AdamW", net, lr=0.1, weight_decay=0.5)
    for param in net.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    changed = {name for name, value in net.state_dict().items() if not value.equal(before[name])}
    assert changed == {"embed.weight", "hidden.weight", "head.weight"}


def test_a_linear_layer_with_norm_in_its_name_decays():
    layer = type("NormalInitLinear", (nn.Linear,), {})(4, 4, bias=False)
    assert create("adamw", layer, weight_decay=0.5).param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("name", ["fc", "output", "embed_out"])
def test_muon_leaves_the_output_layer_to_adamw(name):
    inner = nn.ModuleDict({"fc": nn.Linear(4, 4)})
    net = nn.ModuleDict({"inner": inner, name: nn.Linear(4, 2)})
    if name == "embed_out":
        net.get_output_embeddings = lambda: net.embed_out
    groups = create("muon", net).param_groups
    under_muon = [param for group in groups if group["use_muon"] for param in group["params"]]
    assert list(map(id, under_muon)) == [id(inner.fc.weight)]


def test_a_warm_up_below_one_is_a_share_of_the_steps_as_in_a_suite():
    factors = [lr_factor(update, "constant", 80, warmup=0.05) for update in range(5)]
    assert factors == [0.25, 0.5, 0.75, 1, 1]


def test_muon_is_torchs_muon_on_hidden_matrices_and_its_adamw_elsewhere():
    ours, theirs = model(), model()
    others = [(n, p) for n, p in theirs.named_parameters() if n != "hidden.weight"]
    groups = [
        {"params": [p], "weight_decay": 0.1 * (n in ("embed.weight", "head.weight"))}
        for n, p in others
    ]
    optimizers = [
        create("muon", ours, lr=0.01),
        torch.optim.Muon([theirs.hidden.weight], lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.01),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("admaw", {}, "Did you mean 'adamw'"),
        ("adamw", {"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ("adamw", {"lr": -1}, "lr must be above 0"),
        ("sgd-8bit", {"nesterov": True}, "no option 'nesterov'"),
        ("galore-adamw", {"target_modules": ["hidden"]}, "target_modules needs the model"),
    ],
)
def test_bad_names_and_options_raise_value_error(name, options, message):
    with pytest.raises(ValueError, match=message):
        create(name, model().parameters(), **options)


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    (info := tmp_path / "signs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: signs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[optlab.optimizers]\nsign = support.toys:Sign\nadamw = support.toys:Idle\n"
        "[optlab.techniques]\nbroken = no_such_module:ENTRY\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    caches = (plugins.installed, catalog.techniques)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.mark.usefixtures("plug_in")
def test_an_entry_point_adds_an_optimizer_and_replaces_none():
    with pytest.warns(UserWarning, match="no_such_module:ENTRY did not load"):
        assert type(create("sign", model(), lr=0.5)).__name__ == "Sign"
    assert type(create("adamw", model())) is torch.optim.AdamW
