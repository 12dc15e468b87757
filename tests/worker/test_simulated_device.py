"""The simulated device finds what it is meant to find."""

import pytest
import torch
from support import simulated
from support.toys import toy


def mixing_devices():
    torch.ones(2, device="npu") + torch.ones(2)


def levels():
    from support.simulated.memory import allocator

    whole = torch.ones(1000, device="npu")
    view, seen = whole[:10], [allocator.live]
    del whole
    seen.append(allocator.live)
    doubled = view * 2
    del view
    return [*seen, allocator.live, allocator.highest, doubled.sum().item()]


def operators_of_linear():
    from optlab.worker.meters.matmuls import MatmulWatch

    class Names(MatmulWatch):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    names, x = [], torch.ones(2, 2, device="npu")
    with Names():
        torch.nn.functional.linear(x, x)
    return names


def test_it_refuses_tensors_of_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        simulated.call(mixing_devices)


def test_it_counts_storages_up_to_its_cap():
    assert simulated.call(levels, cap=4040) == [4000, 4000, 40, 4040, 20]
    with pytest.raises(torch.OutOfMemoryError):
        simulated.call(levels, cap=4039)


def test_it_names_the_line_that_waits_in_a_timed_step():
    reading = {"target": "support.hungry:ReadingSGD", "lr": 0.1}
    seen = simulated.trial(toy("regression"), optimizer=reading)
    [(cause, count)] = seen.timed_waits.items()
    assert count == 2
    assert cause.startswith("_local_scalar_dense at worker/train/updater.py:")
    assert len(seen.waits_by_step) == sum(steps for steps, _ in seen.result.timing.blocks)


def test_only_its_mps_variant_has_a_linear_kernel():
    assert simulated.call(operators_of_linear, mps=True) == ["linear"]
    assert simulated.call(operators_of_linear) == ["t", "mm"]


def test_it_stays_out_of_this_process():
    simulated.call(levels)
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert not hasattr(torch, "npu")
