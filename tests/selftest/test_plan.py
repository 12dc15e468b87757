from dataclasses import replace

import pytest

from optlab import catalog
from optlab.catalog.host import Host, package
from optlab.launch.selftest.checks import skipped
from optlab.plan.rules import conflicts_of
from optlab.plan.selftest import TrialCheck, plan_checks


def by_title(host):
    return {check.title: check for check in plan_checks(host)}


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_every_technique_but_an_optimizer_has_a_valid_cell(device):
    checks = plan_checks(Host(device))
    titles = [check.title for check in checks]
    assert titles[:2] == ["meters: clock", "meters: memory"]
    assert len(set(titles)) == len(titles)
    cells = [check.cell for check in checks if isinstance(check, TrialCheck)]
    assert [cell.label for cell in cells if conflicts_of(cell)] == []
    for name, axis in catalog.AXES.items():
        tried = {cell.choices[name].name for cell in cells}
        assert name == "optimizer" or tried == {entry.name for entry in axis.entries}


def test_a_new_library_is_a_family_and_a_new_fused_optimizer_has_its_kernels_checked(monkeypatch):
    axis, adamw = catalog.AXES["optimizer"], catalog.find("optimizer", "adamw")
    later = [
        replace(adamw, name=name, factory=f"far:{name}", needs=(package("far"),))
        for name in ("first", "second")
    ]
    later.append(replace(catalog.find("optimizer", "compact-lion"), name="third"))
    monkeypatch.setitem(catalog.AXES, "optimizer", replace(axis, entries=(*axis.entries, *later)))
    monkeypatch.setattr(catalog, "techniques", catalog.techniques.__wrapped__)
    checks = by_title(Host("cpu"))
    assert {"optimizer: first", "kernels: third"} <= checks.keys()
    assert "optimizer: second" not in checks
    assert "pip install far" in skipped(checks["optimizer: first"], Host("cpu")).detail


def test_what_a_device_lacks_is_skipped_with_the_reason():
    one_gpu, mac = Host("cuda", capability=(7, 5)), Host("mps")
    checks = by_title(one_gpu)
    assert "capability 8.0" in skipped(checks["precision: tf32"], one_gpu).detail
    assert skipped(checks["parallel: ddp"], one_gpu) is None  # NCCL runs with one rank
    assert skipped(by_title(mac)["estimate: adamw"], mac).detail == "there is no estimate for mps"


def test_a_cell_has_the_options_that_reading_a_suite_adds():
    assert (
        by_title(Host("cpu"))["parallel: deepspeed"].cell.choices["parallel"].options["stage"] == 2
    )
