import copy

import pytest
import torch
from support.fused import CPU_BACKENDS, DTYPES, assert_identical, require_backend, snapshot
from support.muon import Mixed, distance, first_update, fit, loss_of, polar, trained, weights
from torch import nn

from optlab import optim
from optlab.optim import CompactMuon
from optlab.testing import Capabilities, check_optimizer
from optlab.worker.meters.memory import memory_meter

EXACT = {"ns_dtype": "float32"}


def update(grad, layout=None, **options):
    """What one step at lr 1 takes from a tensor of zeros."""
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    CompactMuon([{"params": [param], **(layout or {})}], lr=1, **EXACT | options).step()
    return -param.detach()


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(("auto", each) for each in DTYPES),
        pytest.param("torch", DTYPES[1], marks=pytest.mark.slow),
    ],
)
def test_it_conforms(backend, dtype):
    invalid = {"lr": -1, "momentum": 1, "coefficients": "best", "ns_dtype": "float16"}
    invalid |= {"workspace_bytes": 0, "betas": (1, 2), "state_bits": 4}
    claims = Capabilities.like_adamw(dtype=dtype, bytes_per_parameter=1.05, invalid_options=invalid)
    passed = check_optimizer(lambda g, **more: CompactMuon(g, backend=backend, **more), claims)
    assert "resume" in passed


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("normalize_rows", [True, False])
def test_it_follows_the_rule_in_float64(normalize_rows, nesterov):
    torch.manual_seed(0)
    param = nn.Parameter(torch.randn(96, 24))
    start = w = param.detach().double()
    m, v = torch.zeros_like(w), torch.zeros(96, 1)
    options = {"normalize_rows": normalize_rows, "nesterov": nesterov, "momentum": 0.8}
    optimizer = CompactMuon([param], lr=0.1, weight_decay=0.2, **options, **EXACT)
    for _ in range(6):
        param.grad = g = torch.randn(96, 24) * torch.rand(96, 1)
        optimizer.step()
        m = 0.8 * m + 0.2 * g
        o = polar(0.2 * g + 0.8 * m if nesterov else m)
        if normalize_rows:
            v = 0.95 * v + 0.05 * o.square().mean(1, keepdim=True)
            o = o / v.sqrt() * o.norm() / (o / v.sqrt()).norm()
        w = 0.98 * w - 0.1 * 0.2 * 96**0.5 * o
    assert distance(param.detach() - 0.98**6 * start, w - 0.98**6 * start) < 0.02
    assert distance(optimizer.moments(param)["momentum_buffer"], m) < 0.02


def test_with_torch_s_choices_it_follows_torch_s_muon():
    torch.manual_seed(0)
    ours, theirs = (nn.Parameter(torch.zeros(48, 40)) for _ in range(2))
    optimizers = [
        CompactMuon([ours], lr=0.1, normalize_rows=False, coefficients="classic"),
        torch.optim.Muon([theirs], lr=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(10):
        ours.grad = theirs.grad = torch.randn(48, 40)
        for optimizer in optimizers:
            optimizer.step()
    assert distance(ours.detach(), theirs.detach()) < 0.03


def test_the_rest_gets_compact_adamw():
    ours, theirs = (nn.Parameter(torch.ones(40, 9)) for _ in range(2))
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.3}
    mixed = CompactMuon([{"params": [ours], "use_muon": False}], **options)
    adamw = optim.CompactAdamW([theirs], **options)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(40, 9)
        mixed.step(), adamw.step()
    assert_identical(snapshot(mixed), snapshot(adamw))


def rows(*indices):
    return lambda x: [x[each] for each in indices]


@pytest.mark.parametrize(
    ("shape", "layout", "matrices"),
    [
        ((32, 16), {"split": (16, 8, 8)}, rows(slice(16), slice(16, 24), slice(24, 32))),
        ((8, 9), {"split": (2, 2)}, rows([0, 1, 4, 5], [2, 3, 6, 7])),
        ((8, 30), {"transposed": True}, lambda x: [x.T]),
        ((6, 40), {"transposed": True, "split": (20, 20)}, lambda x: x.T.chunk(2)),
        ((40, 4, 2, 2), {}, lambda x: [x.flatten(1)]),
        ((3, 20, 7), {"stacked": True, "split": (10, 10)}, lambda x: x.flatten(0, 1).chunk(6)),
        (
            (2, 5, 24),
            {"stacked": True, "transposed": True, "split": (1, 1)},
            lambda x: [each.T[start::2] for each in x for start in (0, 1)],
        ),
    ],
)
@pytest.mark.parametrize("workspace_bytes", [1, 1 << 24])
def test_each_matrix_in_a_tensor_is_updated_on_its_own(shape, layout, matrices, workspace_bytes):
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    got = update(grad, layout, workspace_bytes=workspace_bytes)
    for actual, gradient in zip(matrices(got), matrices(grad), strict=True):
        assert distance(actual, first_update(gradient)) < 1e-3


def test_cautious_decay_spares_the_weights_that_the_update_enlarges():
    torch.manual_seed(0)
    start, grad = torch.randn(2, 16, 16)
    param = nn.Parameter(start.clone())
    param.grad = grad
    CompactMuon([param], lr=1, weight_decay=0.5, cautious_decay=True, **EXACT).step()
    step = update(grad)
    torch.testing.assert_close(param.detach(), start.where(step * start < 0, start / 2) - step)


@pytest.mark.parametrize("ns_dtype", ["float32", "bfloat16"])
def test_huge_gradients_give_the_usual_update_and_zeros_give_none(ns_dtype):
    grad = torch.rand(24, 40, generator=torch.Generator().manual_seed(0)) * 2 - 1
    grad[0, 0], grad[5] = 1, 0
    for options in ({}, {"momentum": 0, "nesterov": False}):
        usual, huge = (
            update(grad * size, ns_dtype=ns_dtype, **options)
            for size in (1, torch.finfo(torch.float32).max)
        )
        assert distance(huge, usual) < 0.05
        assert not huge[5].any()
    assert not update(grad * 0, ns_dtype=ns_dtype).any()


def test_a_channels_last_filter_gets_the_same_update():
    grad = torch.randn(12, 5, 3, 3)
    got = update(grad.contiguous(memory_format=torch.channels_last))
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(got, update(grad))


@pytest.mark.parametrize("rounding", ["stochastic", "correction"])
def test_bf16_weights_take_updates_below_their_last_bit(rounding):
    param = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = CompactMuon([param], lr=1e-3, weight_decay=0, rounding=rounding)
    param.grad = torch.eye(64, dtype=torch.bfloat16)
    for _ in range(100):
        optimizer.step()
    expected = 0.1 * first_update(torch.eye(64))[0, 0].item()
    assert 1 - param.diagonal().float().mean().item() == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [(torch.float32, "stochastic"), (torch.bfloat16, "stochastic"), (torch.float16, "correction")],
)
def test_the_c_kernels_give_the_reference_s_bits(backend, dtype, rounding):
    require_backend(backend)
    options = {"dtype": dtype, "rounding": rounding, "cautious_decay": True, **EXACT}
    actual, expected = (snapshot(trained(backend=each, **options)) for each in (backend, "torch"))
    assert_identical(actual, expected)


def test_temporaries_stay_within_the_workspace():
    shapes = [(64, 64)] * 12 + [(256, 64)] * 4 + [(3, 500)] * 4
    experts = {"params": [nn.Parameter(torch.zeros(12, 64, 96))], "stacked": True}
    groups = [{"params": [nn.Parameter(torch.zeros(shape)) for shape in shapes]}, experts]
    for param in (param for group in groups for param in group["params"]):
        param.grad = torch.randn_like(param)

    def peak(**options):
        optimizer = CompactMuon([dict(group) for group in groups], **options)
        optimizer.step()
        meter = memory_meter(torch.device("cpu"))
        with meter.watching(lambda: 0):
            optimizer.step()
        return meter.peaks.peak_bytes

    assert peak(workspace_bytes=700_000, **EXACT) <= 700_000 < peak(**EXACT) / 2
    assert peak(workspace_bytes=350_000, ns_dtype="bfloat16") <= 350_000


def test_a_skipped_step_changes_nothing_and_scaling_is_undone():
    plain, model = trained(), Mixed()
    optimizer, scaler = CompactMuon(model), torch.amp.GradScaler("cpu", init_scale=1024)
    for overflow in (False, True, False, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (torch.inf if overflow else 1)).backward()
        with torch.autocast("cpu"):
            scaler.step(optimizer)
        scaler.update()
    assert_identical(snapshot(optimizer), snapshot(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_backward_gives_the_same_weights(dtype):
    plain, model = Mixed().to(dtype), Mixed().to(dtype)
    optimizer = optim.InBackward(optim.param_groups("compact-muon", model), CompactMuon)
    assert torch.equal(fit(model, optimizer, 4), fit(plain, CompactMuon(plain), 4))


def test_master_weights_keep_the_layouts():
    model = Mixed().bfloat16()
    plain = copy.deepcopy(model).float()
    start = weights(plain)
    optimizer = optim.MasterWeights(optim.param_groups("compact-muon", model), CompactMuon)
    (inner,) = optimizer.inner_optimizers()
    expected = CompactMuon(plain, lr=0.02)
    for group in optimizer.param_groups:
        group["lr"] = 0.02
    assert sorted(inner.describe().values()) == sorted(expected.describe().values())
    assert distance(fit(model, optimizer, 5) - start, fit(plain, expected, 5) - start) < 0.25
    with pytest.raises(ValueError, match="flatten hides the shapes"):
        optim.MasterWeights([{"params": [model.qkv.weight]}], CompactMuon, flatten=True)


@pytest.mark.parametrize("name", ["compact-muon", "muon"])
def test_one_cycle_cycles_muon_s_momentum(name):
    model = Mixed()
    optimizer = optim.create(name, model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    before, momenta = loss_of(model).item(), []
    for _ in range(19):
        fit(model, optimizer, 1)
        scheduler.step()
        momenta.append(optimizer.param_groups[0]["momentum"])
    assert (min(momenta), max(momenta)) == pytest.approx((0.85, 0.95))
    assert loss_of(model) < 0.8 * before


def test_param_groups_keep_the_layouts():
    model = Mixed()
    optimizer = optim.create("compact-muon", model, param_groups={"qkv.*": {"lr_scale": 0}})
    assert optimizer.describe(model) == CompactMuon(model).describe()
    before = copy.deepcopy(model)
    fit(model, optimizer, 1)
    assert torch.equal(model.qkv.weight, before.qkv.weight)
    assert not torch.equal(model.down.weight, before.down.weight)


def test_options_that_change_between_steps_take_effect():
    param = nn.Parameter(torch.zeros(8, 6))
    param.grad = torch.randn(8, 6)
    optimizer = CompactMuon(
        [param], lr=0, momentum=0, nesterov=False, normalize_rows=False, **EXACT
    )
    optimizer.step()
    optimizer.param_groups[0].update(lr=1, split=(4, 4), normalize_rows=True)
    optimizer.step()
    assert torch.equal(-param, update(param.grad, {"split": (4, 4)}, momentum=0, nesterov=False))


def test_a_copy_goes_on_alike():
    model = Mixed()
    optimizer = CompactMuon(model)
    fit(model, optimizer, 2)
    other, copied = copy.deepcopy((model, optimizer))
    assert copied.describe() == optimizer.describe()
    assert torch.equal(fit(other, copied, 2), fit(model, optimizer, 2))


def test_states_and_layouts_that_do_not_fit_are_refused():
    optimizer = trained(1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["row_avg_sq"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"row_avg_sq.*another model"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="saved by CompactMuon"):
        optim.CompactAdamW(Mixed().parameters()).load_state_dict(saved)
    matrix, vector = nn.Parameter(torch.ones(8, 4)), nn.Parameter(torch.ones(8))
    for group, cause in (
        ({"params": [matrix], "split": (3, 3)}, "sum divides the 8 outputs"),
        ({"params": [matrix], "split": 3}, "split must be"),
        ({"params": [matrix], "stacked": True}, "stacked needs 3-D"),
        ({"params": [vector], "use_muon": True}, "use_muon needs 2-D"),
    ):
        with pytest.raises(ValueError, match=cause):
            optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == len(saved["param_groups"])


def test_bare_parameters_go_by_their_shapes_with_a_warning():
    with pytest.warns(UserWarning, match="Pass the model"):
        found = CompactMuon(Mixed().named_parameters()).describe()
    assert (found["head.weight"], found["head.bias"]) == ("Muon on 11 x 10", "AdamW")
