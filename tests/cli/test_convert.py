import copy
import json
from pathlib import Path

import pytest
from support.command import optlab

from optlab.config.document import parse_document, read_document
from optlab.convert import convert_file
from optlab.errors import InputError

SAMPLES = Path(__file__).parents[1] / "convert" / "samples"
KINDS = {
    "ds_config.json": "deepspeed",
    "training_args.yaml": "hf",
    "swift.sh": "swift",
    "fairseq.sh": "fairseq",
    "valle.yaml": "vall-e",
}


@pytest.fixture(scope="module")
def workers():
    from optlab.launch.workers import Workers

    with Workers() as started:
        yield started


@pytest.mark.parametrize("sample", KINDS)
def test_a_sample_converts_and_its_suite_runs(sample, tmp_path, workers):
    from optlab.config.suite import load_suite
    from optlab.launch.attempt import attempt
    from optlab.plan.cells import expand
    from optlab.plan.rules import judge
    from optlab.schema.trial import Trial

    assert convert_file(SAMPLES / sample).kind == KINDS[sample]
    status, out, err = optlab("convert", SAMPLES / sample, "-o", tmp_path / "suite.yaml")
    assert (status, out, "Not carried over:" in err) == (0, "", True)
    small = ["train.steps=6", "train.eval_samples=2", "workload.size=tiny"]
    host = workers.host("cpu")
    [cell] = expand(load_suite(tmp_path / "suite.yaml", small), host)
    if (verdict := judge(cell, host)).status == "unavailable":
        pytest.skip(verdict.reason)
    assert verdict.status == "runnable"
    result = attempt(workers, Trial(cell=cell, seed=0), "cpu", tmp_path, lambda update: None)
    assert (result.status, len(result.losses)) == ("ok", 6), result.reason


def test_the_suite_goes_to_standard_output_with_the_list_as_comments():
    status, out, err = optlab("convert", SAMPLES / "training_args.yaml")
    line = "- label_smoothing_factor (training_args.yaml:17): optlab has no such setting."
    assert (status, line in err, f"# {line}" in out) == (0, True, True)
    assert parse_document(out, "out").value == convert_file(SAMPLES / "training_args.yaml").suite


@pytest.mark.parametrize("sample", ["swift.sh", "ds_config.json"])
def test_encodings_and_line_ends_change_nothing(sample, tmp_path):
    text = (SAMPLES / sample).read_text().replace("\n", "\r\n")
    (tmp_path / sample).write_bytes(text.encode("utf-16"))
    assert optlab("convert", tmp_path / sample) == optlab("convert", SAMPLES / sample)


def test_users_text_stays_text_and_left_out_values_stay_out(tmp_path):
    config = {"max_steps": 3, "hub_token": "private", "x\nseeds: [7]\x1b[2J": 1}
    (tmp_path / "a.json").write_text(json.dumps(config))
    _, out, err = optlab("convert", tmp_path / "a.json")
    assert "seeds" not in parse_document(out, "out").value
    assert "\x1b" not in out + err
    assert "private" not in out + err


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("", [], "holds no settings"),
        ("[1, 2]", [], "holds no settings"),
        ("fp16: true", [], "Name one with --from"),
        ("fp16: true", ["--from", "fairsek"], "Did you mean 'fairseq'?"),
        ("colour: red", ["--from", "hf"], "has no setting for"),
        ("workload: gpt", [], "is a suite already"),
        ("optim: sgd\noptim: adagrad", [], "a.yaml:2: optim: is set twice"),
        ("max_steps: 3\nlearning_rate: fast", [], "a.yaml:2: learning_rate: must be a number"),
    ],
)
def test_bad_input(text, more, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    status, out, err = optlab("convert", tmp_path / "a.yaml", *more)
    assert (status, out, message in err) == (2, "", True), err


def test_strict_fails_only_on_a_difference_in_the_training(tmp_path):
    (tmp_path / "a.yaml").write_text("max_steps: 3\nlogging_steps: 1\nneftune_noise_alpha: 0")
    assert optlab("convert", tmp_path / "a.yaml", "--strict")[0] == 0
    (tmp_path / "a.yaml").write_text("max_steps: 3\nlogging_steps: 1\nneftune_noise_alpha: 5")
    status, out, err = optlab("convert", tmp_path / "a.yaml", "--strict")
    assert (status, optlab("convert", tmp_path / "a.yaml")) == (1, (0, out, err))
    order = [
        err.index(x) for x in ("Warnings", "neftune", "Notes", "do not change", "logging_steps")
    ]
    assert order == sorted(order)


def test_from_forces_the_kind(tmp_path):
    (tmp_path / "a.yaml").write_text("fp16: true")
    assert "fp16-master" in optlab("convert", tmp_path / "a.yaml", "--from", "fairseq")[1]
    assert "fp16-mixed" in optlab("convert", tmp_path / "a.yaml", "--from", "HuggingFace")[1]


def test_no_file_is_lost(tmp_path):
    config, suite = tmp_path / "a.yaml", tmp_path / "suite.yaml"
    config.write_text("max_steps: 3")
    suite.write_text("edited")
    assert optlab("convert", config, "-o", config, "--force")[0] == 2
    assert optlab("convert", config, "-o", suite)[0] == 2
    assert (config.read_text(), suite.read_text()) == ("max_steps: 3", "edited")
    assert optlab("convert", config, "-o", suite, "--force")[0] == 0
    assert optlab("convert", config, "-o", suite)[0] == 0


def keys_of(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from keys_of(item, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["ds_config.json", "training_args.yaml", "valle.yaml"])
def test_any_wrong_value_converts_or_is_refused_in_words(sample, tmp_path):
    original = read_document(SAMPLES / sample).value
    for *path, last in keys_of(original):
        for wrong in (None, "auto", "word", -1, 0, True, [], [[]], {"a": {}}, "$X"):
            section = config = copy.deepcopy(original)
            for part in path:
                section = section[part]
            section[last] = wrong
            (tmp_path / "a.json").write_text(json.dumps(config))
            try:
                text = convert_file(tmp_path / "a.json").text()
            except InputError as error:
                assert "a.json" in str(error)  # noqa: PT017
            else:
                assert "cannot run as it is" not in text, (path, last, wrong, text)
