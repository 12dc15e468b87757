import copy
import inspect
import pickle

import bitsandbytes as bnb
import dadaptation
import pytest
import torch
from torch import nn
from torch.nn import Linear
from torch.optim import SGD, Adagrad, Adam, AdamW

import optlab
from optlab.nn import BitLinear, convert_linear

PATCHED = Adam, AdamW, SGD, Adagrad, nn.Linear, nn.Embedding, nn.TransformerEncoderLayer


def params():
    return [nn.Parameter(torch.linspace(-1, 1, 4096))]


def trained(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    for _ in range(4):
        optimizer.zero_grad()
        param.square().sum().backward()
        optimizer.step()
    return param


@pytest.mark.filterwarnings("error:optlab.inject")
@pytest.mark.parametrize(
    ("family", "stock", "options", "substitute", "implied"),
    [
        ("8bit", Adam, {"betas": (0.8, 0.9)}, bnb.optim.Adam8bit, {}),
        ("8bit", AdamW, {"lr": 0.01}, bnb.optim.AdamW8bit, {}),
        ("8bit", SGD, {"momentum": 0.9}, bnb.optim.SGD8bit, {"lr": 1e-3}),
        ("8bit", Adagrad, {}, bnb.optim.Adagrad8bit, {}),
        ("dadapt", Adam, {}, dadaptation.DAdaptAdam, {}),
        ("dadapt", AdamW, {}, dadaptation.DAdaptAdam, {"decouple": True, "weight_decay": 0.01}),
        ("dadapt", SGD, {"lr": 1.0, "momentum": 0.9}, dadaptation.DAdaptSGD, {}),
        ("dadapt", Adagrad, {}, dadaptation.DAdaptAdaGrad, {}),
    ],
)
def test_an_optimizer_is_its_substitute(family, stock, options, substitute, implied):
    with optlab.inject(optimizers=family):
        optimizer = stock(iter(params()), foreach=True, **options)
        assert isinstance(optimizer, getattr(torch.optim, stock.__name__))
    direct = substitute(params(), **options, **implied)
    assert isinstance(optimizer, substitute)
    assert optimizer.defaults == direct.defaults
    assert torch.equal(trained(optimizer), trained(direct))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(trained(optimizer), trained(direct))
    assert type(pickle.loads(pickle.dumps(optimizer))) is substitute


def test_positional_arguments_keep_torchs_meaning():
    with optlab.inject(optimizers="dadapt"):
        optimizer = SGD(params(), 1.0, 0.9, 0, 0.125)
    assert (optimizer.defaults["momentum"], optimizer.defaults["weight_decay"]) == (0.9, 0.125)


def test_a_groups_momentum_reaches_8bit_sgd():
    with optlab.inject(optimizers="8bit"):
        optimizer = SGD([{"params": params(), "momentum": 0.5}], 0.01, momentum=0.9)
    assert torch.equal(trained(optimizer), trained(bnb.optim.SGD8bit(params(), 0.01, 0.5)))


@pytest.mark.parametrize(
    ("family", "build", "message"),
    [
        ("dadapt", lambda: AdamW(params(), 3e-4), "lr=0.0003 makes no sense.*stall"),
        ("dadapt", lambda: SGD([{"params": params(), "lr": 30}]), "lr=30 makes no sense.*diverge"),
        ("8bit", lambda: Adam(params(), weight_decay=0.1), "decouples weight_decay"),
        ("8bit", lambda: SGD(iter(params())), "stays torch's SGD"),
    ],
)
def test_warnings_point_at_the_users_line(family, build, message):
    with optlab.inject(optimizers=family), pytest.warns(UserWarning, match=message) as caught:
        assert build().param_groups[0]["params"]
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("family", ["8bit", "dadapt"])
@pytest.mark.parametrize(
    ("stock", "options"),
    [
        (AdamW, {"amsgrad": True}),
        (Adam, {"maximize": True}),
        (SGD, {"nesterov": True}),
        (SGD, {"dampening": 0.5}),
        (Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_options_that_the_substitute_would_ignore_are_refused(family, stock, options):
    with optlab.inject(optimizers=family):
        with pytest.raises(ValueError, match=f"has no {next(iter(options))}"):
            stock(params(), **options)
        with pytest.raises(ValueError, match=f"has no {next(iter(options))}"):
            stock([{"params": params(), **options}])


def test_dadapt_refuses_different_rates_at_once():
    with optlab.inject(optimizers="dadapt"), pytest.raises(ValueError, match="one lr"):
        Adam([{"params": params(), "lr": 0.5}, {"params": params()}])


@pytest.mark.parametrize("kind", ["int8", "nf4", "bitnet", "qat-int8"])
def test_a_linear_layer_equals_the_converted_one_after_the_models_own_init(kind):
    def build():
        torch.manual_seed(0)
        layer = Linear(64, 32)
        nn.init.normal_(layer.weight, std=0.02)
        return layer

    expected, x = convert_linear(build(), kind), torch.randn(4, 64)
    with optlab.inject(linear=kind):
        layer = build()
        assert type(layer) is type(expected)
        assert isinstance(layer, nn.Linear)
    layer.load_state_dict(build().state_dict())
    layer = copy.deepcopy(layer.to("cpu"))
    with torch.inference_mode():
        layer(x)
    assert torch.equal(layer(x.requires_grad_()), expected(x))
    assert layer.weight.dtype == expected.weight.dtype
    layer(x).sum().backward()
    assert x.grad.any()
    assert (layer.weight.grad is None) == (kind == "nf4")


def test_nf4_leaves_a_head_that_is_tied_to_a_trainable_embedding():
    with optlab.inject(linear="nf4"):
        model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 8))
        model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="stays plain"):
        model(torch.arange(8))
    assert type(model[1]) is nn.Linear
    assert model[1].weight is model[0].weight


def test_an_embedding_keeps_32bit_state_under_an_injected_optimizer():
    with optlab.inject(optimizers="8bit", embedding="bnb-embedding"):
        model = nn.Sequential(nn.Embedding(64, 64, padding_idx=0), nn.Linear(64, 64, bias=False))
        optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(8)).sum().backward()
    optimizer.step()
    assert isinstance(model[0], bnb.nn.Embedding)
    assert not model[0].weight[0].any()
    dtypes = [optimizer.state[param]["state1"].dtype for param in model.parameters()]
    assert dtypes == [torch.float32, torch.uint8]


def test_torchs_encoder_calls_the_layers_in_evaluation_too():
    with optlab.inject(linear="bitnet"):
        block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = torch.randn(1, 3, 8)
    training = block(x)
    with torch.no_grad():
        torch.testing.assert_close(block.eval()(x), training)


def test_subclasses_keep_working_and_stay_themselves():
    with optlab.inject(optimizers="8bit", linear="bitnet"):

        class Doubled(nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        class Mine(torch.optim.AdamW):
            pass

        layer = Doubled(2, 2)
        with pytest.warns(UserWarning, match="Mine is a subclass of AdamW") as caught:
            optimizer = Mine(layer.parameters())
        assert "weight_decay" in inspect.signature(AdamW).parameters
    assert (type(layer), type(optimizer), len(caught)) == (Doubled, Mine, 1)
    assert torch.equal(layer(torch.zeros(2)), 2 * layer.bias)


def test_contexts_nest():
    def kinds():
        return type(nn.Linear(2, 2)).__name__, type(AdamW(params())).__name__

    with optlab.inject(optimizers="8bit", linear="bitnet"):
        with optlab.inject(optimizers="dadapt"):
            assert kinds() == ("BitLinear", "DAdaptAdam")
            with optlab.inject(optimizers="plain", linear="plain"):
                assert kinds() == ("Linear", "AdamW")
        assert kinds() == ("BitLinear", "AdamW8bit")
    assert kinds() == ("Linear", "AdamW")


def test_everything_is_restored_after_an_error():
    before = [cls.__init__ for cls in PATCHED]

    @optlab.inject("8bit", "bitnet", "bnb-embedding")
    def fail():
        raise KeyError(type(nn.Linear(2, 2)))

    with pytest.raises(KeyError) as caught:
        fail()
    assert caught.value.args == (BitLinear,)
    assert [cls.__init__ for cls in PATCHED] == before


@pytest.mark.parametrize("name", ["optimizers", "linear", "embedding"])
def test_an_unknown_kind_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be one of"), optlab.inject(**{name: "4bit"}):
        pass
