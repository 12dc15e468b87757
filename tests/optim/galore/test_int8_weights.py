import copy

import pytest
import torch
from support.galore import assert_identical, loss_at, small_model, through_file, train
from torch import nn

from optlab.optim.galore import (
    Int8Weight,
    QGaLoreAdamW8bit,
    dequantize_weights,
    galore_param_groups,
    quantize_weights,
)


def float_twin(model):
    twin = copy.deepcopy(model)
    dequantize_weights(twin)
    return twin


def int8_model(seed=0, **options):
    model = small_model(seed)
    galore_param_groups(model, 2, int8_weights=True, **options)
    return model


def stored_bytes(tensor):
    parts = tensor.stored if isinstance(tensor, Int8Weight) else [tensor]
    return sum(part.untyped_storage().nbytes() for part in parts)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_weight_takes_a_byte_per_value_and_stays_the_same_parameter(device):
    layer = nn.Linear(64, 32, device=device)
    weight = layer.weight
    weight.tag = "kept"
    quantize_weights(layer, [weight])
    assert layer.weight is weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.tag) == ((32, 64), torch.float32, "kept")
    assert stored_bytes(weight) == 2048 + 8 * 5


@pytest.mark.parametrize("autocast", [False, True])
def test_backward_keeps_no_float_copy_of_a_weight(autocast):
    layer = nn.Linear(128, 128)
    quantize_weights(layer, [layer.weight])
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
    ):
        layer(torch.ones(2, 1, 128, requires_grad=True))
    assert max(map(stored_bytes, saved)) == 128 * 128 + 64 * 5


def transformer():
    torch.manual_seed(0)
    return nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_outputs_and_gradients_are_those_of_the_decoded_weights(autocast):
    """Cross-attention splits its weight, so this covers views as well."""
    model = transformer()
    galore_param_groups(model, 2, int8_weights=True)
    assert sum(isinstance(param, Int8Weight) for param in model.parameters()) == 6
    twin, inputs = float_twin(model), torch.randn(2, 2, 5, 8)
    results = []
    for each in (model, twin):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = each(*inputs)
        output[..., 0].sum().backward()
        results.append([output, *(param.grad for param in each.parameters())])
    assert all(type(tensor) is torch.Tensor for tensor in results[0])
    torch.testing.assert_close(*results)


def test_the_encoder_s_fused_inference_path_decodes_too():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    galore_param_groups(model, 2, int8_weights=True)
    twin, inputs = float_twin(model), torch.randn(2, 5, 8)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            torch.testing.assert_close(model(inputs), twin(inputs))


def test_a_compiled_model_trains_like_the_eager_one():
    losses = []
    for backend in ("aot_eager", None):
        model = small_model()
        optimizer = QGaLoreAdamW8bit(galore_param_groups(model, 2, int8_weights=True), lr=0.01)
        run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        losses.append(train(run, optimizer, range(3)))
    assert losses[0] == pytest.approx(losses[1])


def test_clipping_and_the_loss_scaler_see_the_gradients():
    model = small_model()
    optimizer = QGaLoreAdamW8bit(galore_param_groups(model, 2, int8_weights=True), lr=0.01)
    twin, scaler = float_twin(model), torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(loss_at(model, 0)).backward()
    loss_at(twin, 0).backward()
    scaler.unscale_(optimizer)
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, twin)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    scaler.update()
    model[0].weight.grad[0, 0] = float("inf")
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), optimizer.skipped_steps, len(optimizer.state)) == (512, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("stochastic", "expected"), [(True, -0.02), (False, 0.0)])
def test_updates_far_below_one_code_add_up_only_when_rounding_is_stochastic(
    stochastic, expected, dtype
):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64, bias=False, dtype=dtype)
    nn.init.uniform_(layer.weight, -1, 1)  # one code is 0.008
    groups = galore_param_groups(layer, 1, ".*", int8_weights=True, stochastic_round=stochastic)
    # A basis of 64 equal values spreads each step of lr over them as lr / 8.
    optimizer = QGaLoreAdamW8bit(groups, lr=0.004, weight_decay=0.0)
    start = layer.weight.decode(torch.float32)
    for _ in range(40):
        layer.weight.grad = torch.ones(64, 64, dtype=dtype)
        optimizer.step()
    moved = (layer.weight.decode(torch.float32) - start).mean().item()
    assert moved == pytest.approx(expected, abs=0.002)


def test_the_state_dict_holds_plain_codes_and_scales():
    state = through_file(int8_model(weight_group_size=32).state_dict())
    first = {key: (v.dtype, v.numel()) for key, v in state.items() if key.startswith("0.weight")}
    assert first == {
        "0.weight_codes": (torch.uint8, 128),
        "0.weight_scale": (torch.float32, 4),
        "0.weight_zero": (torch.uint8, 4),
        "0.weight_format": (torch.int64, 4),
    }
    other = int8_model(1, weight_group_size=32)
    other.load_state_dict(state)
    assert_identical(other.state_dict(), state)


@pytest.mark.parametrize("source", [small_model, lambda: int8_model(weight_group_size=16)])
def test_float_weights_and_other_group_sizes_load_with_rounding(source):
    model = int8_model(1)
    model.load_state_dict(source().state_dict())
    assert isinstance(model[0].weight, Int8Weight)
    torch.testing.assert_close(model[0].weight.decode(), small_model()[0].weight, rtol=0, atol=3e-3)


def test_damaged_newer_and_misshapen_checkpoints_are_refused():
    model = int8_model()
    state = model.state_dict()
    with pytest.raises(ValueError, match=r"lacks 0\.weight_scale"):
        model.load_state_dict({key: v for key, v in state.items() if key != "0.weight_scale"})
    with pytest.raises(ValueError, match="upgrade optlab"):
        model.load_state_dict(state | {"0.weight_format": torch.tensor([2, 256, 16, 8])})
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model.load_state_dict(state | {"0.weight_format": torch.tensor([1, 256, 8, 16])})


def test_ties_survive_quantizing_and_export():
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16, bias=False))
    model[1].weight = model[0].weight
    galore_param_groups(model, 2, ["0"], int8_weights=True)
    assert model[1].weight is model[0].weight
    tokens = torch.arange(16)
    output = model(tokens)
    dequantize_weights(model)
    assert model[1].weight is model[0].weight
    assert type(model[0].weight) is nn.Parameter
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    assert torch.equal(model(tokens), output)


def test_casting_the_model_keeps_the_codes():
    model = int8_model()
    before = through_file(model.state_dict())
    model.to(torch.bfloat16)
    assert (type(model[0].weight), model[0].weight.dtype) == (Int8Weight, torch.bfloat16)
    assert torch.equal(model.state_dict()["0.weight_codes"], before["0.weight_codes"])
    assert type(model.to("meta")[0].weight) is Int8Weight
    assert model[0].weight.codes.is_meta


def test_writing_in_place_reaches_the_codes():
    weight = int8_model()[0].weight
    start, codes = weight.decode(), weight.codes.clone()
    with torch.no_grad():
        weight.copy_(start)
        assert torch.equal(weight.codes, codes)
        weight[1].zero_()
        weight.mul_(2)
    start[1] = 0
    torch.testing.assert_close(weight.decode(), 2 * start, rtol=0, atol=5e-3)


def test_a_step_between_forward_and_backward_is_caught():
    model = small_model()
    optimizer = QGaLoreAdamW8bit(galore_param_groups(model, 2, int8_weights=True)[:1])
    loss = loss_at(model, 0)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_that_a_graph_holds_are_refused_before_any_changes():
    model = small_model()
    output = model[2](torch.ones(16))
    with pytest.raises(ValueError, match=r"2\.weight.*quantize before you wrap or run"):
        galore_param_groups(model, 2, int8_weights=True)
    assert output.requires_grad
    assert type(model[0].weight) is nn.Parameter


def test_transformer_engine_layers_are_refused():
    layer = type("Linear", (nn.Linear,), {"__module__": "transformer_engine.pytorch"})(4, 4)
    with pytest.raises(ValueError, match=r"int8_weights.*Transformer Engine"):
        quantize_weights(layer, [layer.weight])


@pytest.mark.gpu
def test_int8_weights_move_to_cuda_and_train():
    model = small_model()
    groups = galore_param_groups(model, 4, int8_weights=True)
    losses = train(model.cuda(), QGaLoreAdamW8bit(groups, lr=0.02), range(40))
    assert model[0].weight.codes.is_cuda
    assert losses[-1] < 0.6 * losses[0]
