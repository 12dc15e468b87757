import copy
import pickle

import pytest
import torch
from support.tiny_models import gradients, hf_gpt2, hf_t5, lm_loss, tied_lm, tokens
from torch import nn
from torch.profiler import ProfilerActivity, profile

import optlab.nn as onn
from optlab.nn import checkpointing

both = pytest.mark.parametrize("offload", [False, True])


def backward(model, loss=lm_loss, autocast=False, device="cpu"):
    torch.manual_seed(5)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        value = loss(model)
    value.backward()
    return gradients(model), torch.get_rng_state(), torch.rand(4, device=device)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_and_random_state_are_exact_under_dropout(offload, autocast, device):
    plain, model = tied_lm(dropout=0.5).to(device), tied_lm(dropout=0.5).to(device)
    assert onn.checkpoint_blocks(model, offload=offload) == ["blocks.0", "blocks.1"]
    options = {"autocast": autocast, "device": device}
    assert_equal(backward(model, **options), backward(plain, **options))
    assert list(model.state_dict()) == list(plain.state_dict())


@both
@pytest.mark.parametrize("make", [hf_gpt2, hf_t5])
def test_hugging_face_models_are_exact_and_still_generate(make, offload):
    def loss(model):
        # A cache copies keys and values, and a matmul may round differently on the copy.
        return model(tokens(), labels=tokens(), use_cache=model is not plain).loss

    plain, model = make(), make()
    onn.checkpoint_blocks(model, offload=offload)
    assert_equal(backward(model, loss), backward(plain, loss))
    assert model.eval()(tokens(), labels=tokens()).past_key_values.get_seq_length() == 7


def peak_bytes(model):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        lm_loss(model, tokens(16, 64)).backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def test_the_measured_peak_falls():
    plain, half, full = (tied_lm(depth=8) for _ in range(3))
    assert len(onn.checkpoint_blocks(half, every=2)) == 4
    onn.checkpoint_blocks(full)
    assert peak_bytes(full) < peak_bytes(half) < peak_bytes(plain)
    assert peak_bytes(full) < 0.5 * peak_bytes(plain)


def stateful_net():
    torch.manual_seed(0)
    spectral = nn.utils.parametrizations.spectral_norm
    return nn.Sequential(
        *(nn.Sequential(spectral(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2))
    )


@both
def test_running_statistics_are_updated_once(offload):
    def loss(model):
        return model(torch.randn(8, 4)).square().sum()

    plain, model = stateful_net(), stateful_net()
    onn.checkpoint_blocks(model, offload=offload)
    assert_equal(backward(model, loss), backward(plain, loss))
    assert_equal(model.state_dict(), plain.state_dict())
    assert model[0][1].num_batches_tracked == 1


@both
def test_a_compiled_model_compiles_its_blocks_and_updates_statistics_once(offload):
    from torch._dynamo.testing import CompileCounterWithBackend

    def make():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3))
        return nn.Sequential(*blocks)

    torch.compiler.reset()
    plain, model, counter = make(), make(), CompileCounterWithBackend("aot_eager")
    onn.checkpoint_blocks(model, offload=offload)
    x = torch.randn(8, 4, requires_grad=True)
    plain(x).square().sum().backward()
    torch.compile(lambda x: model(x), backend=counter)(x).square().sum().backward()
    assert counter.frame_count == 1
    assert "checkpoint" in counter.graphs[0].code
    torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("compiled", [False, True])
def test_offload_moves_each_blocks_input_and_nothing_else(monkeypatch, compiled):
    moved, to_host = [], checkpointing.to_host
    monkeypatch.setattr(checkpointing, "to_host", lambda x: moved.append(x.shape) or to_host(x))
    model = tied_lm()
    onn.checkpoint_blocks(model, offload=True)
    lm_loss(torch.compile(model, backend="aot_eager") if compiled else model).backward()
    assert moved == [(3, 7, 32)] * 2


def test_gradients_reach_blocks_behind_a_frozen_embedding():
    plain, model = tied_lm(), tied_lm()
    for each in (plain, model):
        each.embed.requires_grad_(False)
    onn.checkpoint_blocks(model)
    assert_equal(backward(model), backward(plain))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(clone):
    model = tied_lm()
    onn.checkpoint_blocks(model)
    assert_equal(backward(clone(model)), backward(tied_lm()))
    assert gradients(model) == {}


def test_applying_twice_recomputes_once():
    model, calls = tied_lm(), []
    onn.checkpoint_blocks(model)
    onn.checkpoint_blocks(model, offload=True)
    model.blocks[0].up.register_forward_hook(lambda *args: calls.append(1))
    backward(model)
    assert len(calls) == 2


def test_blocks_can_be_named_and_their_absence_is_an_error():
    assert onn.checkpoint_blocks(tied_lm(), blocks="blocks") == ["blocks.0", "blocks.1"]
    assert onn.checkpoint_blocks(tied_lm(), blocks="blocks.1") == ["blocks.1"]
    with pytest.raises(ValueError, match="no repeated blocks"):
        onn.checkpoint_blocks(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="every"):
        onn.checkpoint_blocks(tied_lm(), every=0)


@pytest.mark.gpu
def test_offload_frees_the_inputs_from_the_device():
    held = []
    for offload in (False, True):
        model = tied_lm(width=256, depth=8).cuda()
        onn.checkpoint_blocks(model, offload=offload)
        lm_loss(model).backward()
        before = torch.cuda.memory_allocated()
        loss = lm_loss(model, tokens(16, 64))
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
        del loss
    assert held[0] - held[1] >= 7 * 16 * 64 * 256 * 4
