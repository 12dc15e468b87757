import dataclasses

import pytest
from support.command import optlab
from support.trials import host

from optlab import catalog
from optlab.catalog.nvidia import install_warnings


def machine(cuda="13.0", **packages):
    packages = {name.replace("_", "-"): version for name, version in packages.items()}
    return dataclasses.replace(host(), device="cuda", cuda=cuda, packages=packages)


def reasons(axis, name, on):
    entry = catalog.find(axis, name)
    needs = entry.needs_with(entry.with_defaults({}))
    return " ".join(filter(None, (need.unmet_reason(on) for need in needs)))


@pytest.mark.parametrize(("cuda", "core"), [("12.8", "core_cu12"), ("13.0", "core_cu13")])
def test_install_commands_match_the_installed_torch_and_keep_it(cuda, core):
    gpu = machine(cuda, torch="2.12.1+cu130")
    assert 'pip install "torch-tensorrt==2.12.*" "torch==2.12.1"' in reasons(
        "compile", "tensorrt", gpu
    )
    wanted = f'--no-build-isolation "transformer_engine[pytorch,{core}]" "torch==2.12.1"'
    assert wanted in reasons("precision", "fp8-te", gpu)


def test_a_tensorrt_for_another_torch_is_warned_of():
    libraries = {"transformer_engine": "2.21.0", "torch_tensorrt": "2.13.0"}
    assert list(install_warnings(machine(torch="2.13.1", **libraries))) == []
    [warning] = install_warnings(machine(torch="2.12.0", **libraries))
    assert "2.13.0 does not match torch 2.12.0" in warning
    assert '"torch-tensorrt==2.12.*"' in warning


def test_doctor_warns_of_the_extras_beside_the_commands():
    if {"torch-tensorrt", "transformer-engine"} & host().packages.keys():
        pytest.skip("the libraries are installed")
    out = optlab("doctor", "--device", "cpu")[1]
    assert out.index("torch-tensorrt==") < out.index("may replace your torch")
    assert out.index("--no-build-isolation") < out.index("in isolation")
