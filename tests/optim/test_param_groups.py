import copy

import pytest
import torch
from support.trials import host
from torch import nn

from optlab import catalog, optim
from optlab.catalog.param_groups import group_option, scales_lr
from optlab.catalog.traits import Trait

OPTIMIZERS = catalog.techniques("optimizer")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(8, 8)
        self.blocks = nn.ModuleList(nn.ModuleDict({"mlp": nn.Linear(8, 8)}) for _ in range(2))
        self.head = nn.Linear(8, 8)


def train(model, optimizer, steps=6):
    """The gradients do not depend on the weights, so each parameter moves by itself."""
    before = copy.deepcopy(model.state_dict())
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for param in model.parameters():
            param.grad = (1 + torch.randn(param.shape, generator=generator)).to(param.dtype)
        optimizer.step()
    return {name: value - before[name] for name, value in model.state_dict().items()}


def moves(name, dtype=torch.float32, **options):
    entry = OPTIMIZERS[name]
    if Trait.COMPILES_ITSELF in entry.traits:
        pytest.skip("it compiles its step, which takes long")
    for need in entry.needs:
        if reason := need.unmet_reason(host()):
            pytest.skip(reason)
    model = Net().to(dtype)
    return train(model, optim.create(name, model, **options))


def same(first, second):
    return all(first[name].equal(second[name]) for name in first)


def option_by_name(model, optimizer, key):
    values = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: values[param] for name, param in model.named_parameters() if param in values}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lr_scale_acts_on_its_group_alone_or_is_refused(name):
    entry, plain = OPTIMIZERS[name], moves(name)
    groups = {"blocks.1.*": {"lr_scale": 4}, "embeddings": {"lr_scale": 4}}
    if not scales_lr(entry):
        with pytest.raises(ValueError, match=f"lr_scale: {name} (finds|has) one"):
            moves(name, param_groups=groups)
        return
    scaled = moves(name, param_groups=groups)
    if entry.lr_scale_key:  # All parameters share the step size, which this changes.
        ratios = {key: (scaled[key].norm() / plain[key].norm()).item() for key in plain}
        assert ratios["embedding.weight"] / ratios["head.weight"] == pytest.approx(4, rel=0.2)
        return
    lr = entry.options["lr"].default
    faster = moves(name, lr=4 * lr)
    if name == "kron" or Trait.LOW_BIT_STATE in entry.traits_with(entry.with_defaults({})):
        # Random draws follow a parameter's position, so these are split in the same way.
        halves = {selector: {"lr_scale": 2} for selector in groups}
        plain, faster = (moves(name, lr=x, param_groups=halves) for x in (lr, 2 * lr))
    for key in plain:
        expected = faster if key.startswith(("blocks.1", "embedding")) else plain
        assert not faster[key].equal(plain[key])
        assert scaled[key].equal(expected[key])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lr_scale_zero_freezes_a_group(name):
    if "lr" not in OPTIMIZERS[name].shared_options:
        start = {"d0": 0.01} if "d0" in OPTIMIZERS[name].options else {}
        moved = moves(name, weight_decay=0.1, **start, param_groups={"head": {"lr_scale": 0}})
        assert [key for key in moved if moved[key].abs().max() < 1e-6] == [
            "head.weight",
            "head.bias",
        ]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_group_that_changes_nothing_changes_no_bit(name):
    dtype = torch.bfloat16 if "rounding" in OPTIMIZERS[name].options else torch.float32
    groups = {selector: {"lr_scale": 1} for selector in ("blocks.0.*", "embeddings", "bias")}
    assert same(moves(name, dtype, param_groups=groups), moves(name, dtype))


def another_value(option):
    if option.choices:
        return next((each for each in option.choices if each != option.default), option.default)
    floats = [0.5, 0.75, 0.875][: option.length or 2]
    values = {"bool": not option.default, "int": 3, "floats": floats}
    return values.get(option.kind, -0.5 if option.minimum is None else option.minimum + 0.5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_option_that_a_group_may_set_is_read_from_the_group(name):
    entry = OPTIMIZERS[name]
    for key, option in entry.options.items():
        # The optimizer's own weight_decay spares the biases.
        selector = "weight" if key == "weight_decay" else "*"
        given = {key: another_value(option)}
        if group_option(entry, key) and not entry.validate(entry.with_defaults(given)):
            assert same(moves(name, param_groups={selector: given}), moves(name, **given)), key


def test_the_first_match_wins_and_biases_keep_their_zero_decay():
    model = Net()
    groups = {"blocks.0.*": {"lr": 0.5}, "vectors": {"lr_scale": 2}, "head": {"weight_decay": 0.3}}
    optimizer = optim.create("adamw", model, lr=1, weight_decay=0.1, param_groups=groups)
    rates, decays = (option_by_name(model, optimizer, key) for key in ("lr", "weight_decay"))
    assert {name: (rates[name], decays[name]) for name in rates} == {
        "embedding.weight": (1, 0.1),
        "blocks.0.mlp.weight": (0.5, 0.1),
        "blocks.0.mlp.bias": (0.5, 0),
        "blocks.1.mlp.weight": (1, 0.1),
        "blocks.1.mlp.bias": (2, 0),
        "head.weight": (1, 0.3),
        "head.bias": (2, 0),
    }


def test_a_tied_weight_goes_to_the_first_group_under_either_name():
    model = Net()
    model.head.weight = model.embedding.weight
    groups = {"head.weight": {"lr_scale": 2}, "embeddings": {"lr_scale": 3}}
    with pytest.warns(UserWarning, match="The group embeddings does nothing"):
        optimizer = optim.create("sgd", model, lr=1, param_groups=groups)
    assert option_by_name(model, optimizer, "lr")["embedding.weight"] == 2


def test_under_muon_lr_scale_multiplies_the_lr_of_each_part():
    model = Net()
    optimizer = optim.create("muon", model, lr=1, adamw_lr=3, param_groups={"*": {"lr_scale": 2}})
    rates = option_by_name(model, optimizer, "lr")
    assert (rates["blocks.0.mlp.weight"], rates["head.weight"]) == (2, 6)


@pytest.mark.parametrize(
    ("name", "groups", "message"),
    [
        ("adamw", {"block.0.*": {"lr": 1}}, r"block.0.\*: matches no parameter.*blocks.0.mlp"),
        ("adamw", {"embedings": {"lr": 1}}, "Did you mean 'embeddings'"),
        ("adamw", {"head": {"lr": 1}}, "head: matches only frozen"),
        ("adamw", {"bias": {"lr_scal": 1}}, "bias.lr_scal: unknown key. Did you mean 'lr_scale'"),
        ("adamw", {"bias": {"lr_scale": -1}}, "must be at least 0"),
        ("adamw", {"bias": {"lr_scale": 2, "lr": 1}}, "both lr and lr_scale"),
        ("adamw", {"bias": 10}, "must be a mapping"),
        ("adamw", ["bias"], "must map roles"),
        ("sgd", {"bias": {"nesterov": True, "momentum": 0}}, "nesterov needs a momentum"),
        ("prodigy", {"bias": {"betas": [0.5, 0.5]}}, "prodigy has one betas for all"),
        ("muon", {"embeddings": {"momentum": 0.5}}, "would do nothing.*under AdamW"),
        ("galore-adamw", {"embeddings": {"rank": 2}}, "would do nothing.*not projected"),
        ("torch.optim:SGD", {"bias": {"momentun": 0.5}}, "Did you mean 'momentum'"),
    ],
)
def test_bad_groups_are_refused(name, groups, message):
    model = Net()
    model.head.requires_grad_(False)
    with pytest.raises(ValueError, match=message):
        optim.create(name, model, param_groups=groups)


def test_vectors_are_found_without_the_model():
    params, rules = nn.Linear(3, 2).parameters(), {"vectors": {"weight_decay": 0.3}}
    groups = optim.create("adamw", params, weight_decay=0.1, param_groups=rules).param_groups
    assert [(x["params"][0].ndim, x["weight_decay"]) for x in groups] == [(2, 0.1), (1, 0.3)]


def test_groups_need_the_model():
    with pytest.raises(ValueError, match="param_groups needs the model"):
        optim.create("adamw", Net().parameters(), param_groups={"bias": {"lr": 1}})


def own(factory, model, /, **options):
    return optim.create(f"{__file__}:{factory}", model, **options)


class Seeing(torch.optim.SGD):
    def __init__(self, params, lr=0.25, model=None, param_groups=None):
        super().__init__(params, lr)
        self.seen = {"model": model, "param_groups": param_groups}


def with_a_mode(params, model="fast"):
    return Seeing(params, model=model)


def with_a_named_mode(params, model: str | None = None):
    return Seeing(params, model=model)


def with_any_keyword(params, **options):
    return Seeing(params, **options)


def of_the_model(model):
    return torch.optim.SGD(model.head.parameters())


def with_one_more_group(groups):
    return torch.optim.SGD([*groups, {"params": [nn.Parameter(torch.zeros(1))]}])


def test_a_users_optimizer_gets_the_names_also_under_wrappers():
    model = Net().bfloat16()
    make = optim.Builder(f"{__file__}:Seeing", model)
    shapes = {name: param.shape for name, param in model.named_parameters()}
    for wrapper in (optim.MasterWeights, optim.MemoryEfficientFP16, optim.InBackward):
        inner = wrapper(make.param_groups(), make).inner_optimizers()
        groups = [group for each in inner for group in each.param_groups]
        pairs = [pair for g in groups for pair in zip(g["param_names"], g["params"], strict=True)]
        assert {name: param.shape for name, param in pairs} == shapes


def test_a_users_optimizer_gets_the_model_if_it_asks_and_keeps_its_own_arguments():
    model = Net()
    assert own("Seeing", model).seen["model"] is model
    given = {"model": "small", "param_groups": {"mine": {"x": 1}}}
    assert own("Seeing", model, **given).seen == given
    assert own("with_any_keyword", model, param_groups=3).seen["param_groups"] == 3
    assert own("with_a_mode", model).seen["model"] == "fast"
    assert own("with_a_named_mode", model).seen["model"] is None
    assert len(own("of_the_model", model).param_groups[0]["params"]) == 2


def test_an_optimizer_that_cannot_take_names_gets_none():
    assert len(own("with_one_more_group", Net()).param_groups) == 3


def test_lr_scale_starts_from_a_users_default_lr():
    model = Net()
    optimizer = optim.create("torch.optim:Adam", model, param_groups={"head": {"lr_scale": 4}})
    assert option_by_name(model, optimizer, "lr")["head.weight"] == 4e-3


def test_schedule_free_is_recognised_through_wrappers():
    for name, entry in OPTIMIZERS.items():
        if name in ("adamw", "schedulefree-adamw-fused"):
            make = optim.Builder(name, Net())
            for optimizer in (
                make(make.param_groups()),
                optim.InBackward(make.param_groups(), make),
            ):
                assert optim.is_schedule_free(optimizer) == (Trait.SCHEDULE_FREE in entry.traits)
