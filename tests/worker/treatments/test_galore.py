import pytest
from support.wrapped_trials import host, trial, verdict

from optlab.config.suite import load_suite
from optlab.optim.galore import (
    GaLoreOptimizer,
    QGaLoreAdamW8bit,
    adamw8bit,
    base,
    galore_param_groups,
    groups,
    moments8bit,
    qgalore,
)
from optlab.plan.cells import expand
from optlab.worker.train.build import make_workload

NAMES = ["galore-adamw", "galore-adafactor", "galore-adamw-8bit", "q-galore"]
SHAPE = {"width": 32, "depth": 3}


def run(name="galore-adamw", settings=None, **options):
    options = {"rank": 4, "update_proj_gap": 3, "target_modules": ["0.0", "1.0"], **options}
    if name in NAMES[2:]:
        options.setdefault("min_8bit_size", 128)
    return trial(optimizer={"name": name, **options}, **{"shape": SHAPE, **(settings or {})})


def failed_claims(result):
    assert result.status == "inactive", result.reason
    return [each.claim for each in result.evidence if not each.holds]


@pytest.mark.parametrize("name", NAMES)
def test_it_reports_tensors_rank_and_refreshes(name):
    result = run(name)
    assert result.status == "ok", result.reason
    keys = "projected_tensors", "projection_rank", "projection_refreshes"
    assert [result.figures[key] for key in keys] == [2, 4, 4]
    assert ("low_bit_state_share" in result.figures) == (name in NAMES[2:])


@pytest.mark.parametrize(
    ("proj_type", "values"), [("std", 3 * 4 * 32), ("full", 2 * 4 * 4 + 2 * 4 * 32)]
)
def test_measured_state_is_adamw_s_less_what_projection_saves(proj_type, values):
    plain, projected = trial(shape=SHAPE), run(proj_type=proj_type)
    assert projected.status == "ok", projected.reason
    assert plain.memory.state_bytes - projected.memory.state_bytes == 2 * 4 * (2 * 32**2 - values)


def test_speed_is_taken_over_whole_refresh_periods():
    timing = run(settings={"train": {"steps": 17}}, update_proj_gap=5).timing
    steps = seconds = 0
    means = []
    for block_steps, block_seconds in timing.blocks:
        steps, seconds = steps + block_steps, seconds + block_seconds
        means += [seconds / steps] * (steps % 5 == 0)
    assert steps % 5  # so that the mean of all timed steps would be another figure
    assert timing.step_seconds == pytest.approx(means[-1])


def test_int8_weights_lower_the_measured_weights_and_peak():
    wide = {"shape": {"width": 64, "depth": 16}, "train": {"steps": 4}}
    plain, int8 = (
        run("q-galore", wide, target_modules=[r"\d+\.0"], int8_weights=flag)
        for flag in (False, True)
    )
    assert int8.status == "ok", int8.reason
    saved = int8.figures["projected_tensors"] * (3 * 64**2 - 5 * 64**2 // 256)
    assert plain.memory.weight_bytes - int8.memory.weight_bytes == saved
    assert plain.memory.peak_bytes - int8.memory.peak_bytes > 0.5 * saved
    assert int8.memory.grad_bytes == plain.memory.grad_bytes


@pytest.mark.parametrize(
    "settings",
    [{"update": "in-backward"}, {"precision": "bf16-master"}, {"precision": "fp16-lean"}],
    ids=str,
)
def test_it_is_seen_through_wrappers(settings):
    result = run("q-galore", settings)
    assert result.status == "ok", result.reason
    assert result.figures["projected_tensors"] == 2


def test_targets_that_match_nothing_are_invalid():
    result = run(target_modules=["attn"])
    assert result.status == "invalid"
    assert "matches nothing" in result.reason


def test_paging_is_unavailable_on_the_cpu():
    found = verdict(optimizer={"name": "galore-adamw-8bit", "is_paged": True})
    assert (found.status, "is_paged pages nothing" in found.reason) == ("unavailable", True)


def test_notes_tell_what_saves_less_than_the_label_suggests():
    result = run("galore-adamw-8bit", rank=32, proj_type="full", min_8bit_size=1025)
    notes = " ".join(result.notes)
    assert "2 of 2 projected matrices keep their full rank" in notes
    assert "2 of 2 projected matrices keep fp32 moments" in notes


def test_a_lazy_refresh_is_counted_and_noted():
    result = run("q-galore", update_proj_gap=1, queue_size=1, cos_threshold=-1)
    assert result.status == "ok", result.reason
    assert result.figures["projection_refreshes"] == 5  # at steps 0, 1, 2, 4 and 8
    assert any("widened the gap from 1 to as much as 16" in note for note in result.notes)


@pytest.mark.filterwarnings("ignore:.*projects nothing")
@pytest.mark.parametrize("name", NAMES)
def test_without_projection_it_is_inactive(name, monkeypatch):
    monkeypatch.setattr(base, "is_projected", lambda param, group: False)
    monkeypatch.setattr(base, "_check_something_is_projected", lambda shares: None)
    assert failed_claims(run(name)) == ["moments projected to rank 4"]


def test_at_another_rank_it_is_inactive(monkeypatch):
    monkeypatch.setattr(base, "rank_for", lambda shape, rank: 2)
    assert failed_claims(run()) == ["moments projected to rank 4"]


@pytest.mark.parametrize("name", ["galore-adamw", "q-galore"])
def test_with_a_doubled_gap_it_is_inactive(name, monkeypatch):
    monkeypatch.setattr(base, "_gap", lambda state, group: 2 * group["update_proj_gap"])
    (claim,) = failed_claims(run(name))
    assert claim.startswith("a new basis every 3 steps")


def test_with_a_gap_that_widens_before_the_queue_is_full_it_is_inactive(monkeypatch):
    monkeypatch.setattr(qgalore, "_adapt_gap", lambda _, state, __: state.update(update_proj_gap=6))
    (claim,) = failed_claims(run("q-galore"))
    assert claim.startswith("a new basis every 3 steps")


def test_with_fp32_moments_it_is_inactive(monkeypatch):
    def create(grad, state, group):
        moments8bit.create_moments(grad, state, group | {"min_8bit_size": 10**9})

    monkeypatch.setattr(adamw8bit, "create_moments", create)
    assert failed_claims(run("galore-adamw-8bit")) == ["state in 8 bits or fewer"]


def test_with_float_bases_it_is_inactive(monkeypatch):
    for method in ("_store_bases", "_basis"):
        monkeypatch.setattr(QGaLoreAdamW8bit, method, getattr(GaLoreOptimizer, method))
    assert failed_claims(run("q-galore")) == ["bases in 4 bits"]


def test_with_unpacked_bases_it_is_inactive(monkeypatch):
    monkeypatch.setattr("optlab.optim.galore.quantize._pack", lambda codes, bits: codes)
    monkeypatch.setattr("optlab.optim.galore.quantize._unpack", lambda codes, bits: codes)
    assert failed_claims(run("q-galore")) == ["bases in 4 bits"]


def test_with_float_weights_it_is_inactive(monkeypatch):
    monkeypatch.setattr(groups, "quantize_weights", lambda *args: None)
    monkeypatch.setattr(GaLoreOptimizer, "_check_group", lambda self, group: None)
    assert failed_claims(run("q-galore", int8_weights=True)) == ["projected weights in int8"]


@pytest.mark.filterwarnings("ignore:is_paged needs CUDA")
def test_with_nothing_paged_it_is_inactive():
    assert failed_claims(run("galore-adamw-8bit", is_paged=True)) == ["state in paged memory"]


def reference_model(name):
    (cell,) = expand(load_suite({"workload": {"name": name, "size": "tiny"}}), host())
    return make_workload(cell.workload, seed=0).model


@pytest.mark.parametrize(("name", "count"), [("gpt", 8), ("llama", 14), ("vit", 8), ("mlp", 4)])
def test_the_reference_models_project_their_blocks(name, count):
    model = reference_model(name)
    chosen = set(galore_param_groups(model)[0]["params"])
    names = [name for name, param in model.named_parameters() if param in chosen]
    assert len(names) == count
    assert all(".attn." in name or ".mlp." in name for name in names)


def test_a_resnet_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"target_modules \(head\), or use another optimizer"):
        galore_param_groups(reference_model("resnet"))
