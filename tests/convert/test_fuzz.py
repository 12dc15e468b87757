import json
from pathlib import Path

import pytest
from support.fuzzing import edited, fuzz, retyped, rounds

from optlab.config.document import parse_document
from optlab.config.suite import load_suite
from optlab.convert import KINDS, convert_file
from optlab.convert.command_line import parse_arguments
from optlab.errors import InputError

SAMPLES = Path(__file__).parent / "samples"
KIND_OF = {
    "ds_config.json": "deepspeed",
    "training_args.yaml": "hf",
    "swift.sh": "swift",
    "trl.yaml": "trl",
    "axolotl.yaml": "axolotl",
    "factory.yaml": "llama-factory",
    "fairseq.sh": "fairseq",
    "valle.yaml": "vall-e",
}
FURTHER_KEYS = """
    seed deepspeed torch_dtype torch_compile_backend torch_compile_mode eval_steps eval_strategy
    lora_rank warmup_steps fp16 bf16 amp nproc_per_node torch_autocast zero_optimization min_lr
    total_num_update end_learning_rate size heads layers optimizer_params scheduler_params compile
    scheduler warmup_min_lr cos_min_ratio initial_scale_power train_file distributed_world_size
    fsdp fsdp_config plugins dataset_mixture activation_offloading quantization_bit optimizer
""".split()  # noqa: SIM905
OWN_NAMES = (
    "optim_args",
    "training",
    "base_model",
    "model_name_or_path",
    "datasets",
    "dataset_name",
    "lora_target",
    "model_revision",
)
each_sample = pytest.mark.parametrize("sample", KIND_OF)


def settings_of(sample):
    text = (SAMPLES / sample).read_text()
    if not sample.endswith(".sh"):
        return parse_document(text, "s").value
    settings = parse_arguments(text, "s").document.value
    return settings | {"fp16": True} if "fp16" in settings else settings  # not the path after it


def converted(path, text, kind=None):
    """What is converted must load, unless a note says that it cannot run."""
    path.write_text(text, encoding="utf-8")
    done = convert_file(path, kind)
    assert parse_document(done.text(), "suite").value == done.suite
    if done.suite["workload"]["name"] != "hf" and "cannot run as it is" not in " ".join(done.notes):
        try:
            load_suite(done.suite, backends=lambda *_: [str(done.suite["matrix"]["compile"][0])])
        except InputError as error:
            raise AssertionError(done.suite) from error
    return done


def test_every_converter_has_a_sample():
    assert set(KIND_OF.values()) == set(KINDS)


@each_sample
@rounds(15, 300)
def test_a_mistyped_config_converts_or_is_refused_by_its_file(tmp_path, sample, seeds):
    text = (SAMPLES / sample).read_text()
    refusals = fuzz(
        seeds,
        lambda rng: retyped(text, rng),
        lambda text: converted(tmp_path / sample, text),
    )
    assert [each for each in refusals if sample not in each] == []


@each_sample
@rounds(15, 500)
def test_a_config_with_any_values_converts_or_is_refused(tmp_path, sample, seeds):
    settings = settings_of(sample)
    refusals = fuzz(
        seeds,
        lambda rng: json.dumps(edited(settings, rng, FURTHER_KEYS), indent=1),
        lambda text: converted(tmp_path / "c.json", text, KIND_OF[sample]),
    )
    assert [each for each in refusals if "c.json" not in each] == []


def respelled(value, yes, no, word):
    if isinstance(value, dict):
        # Modules and paths are the user's own names, in which case matters.
        own = [key for key in value if "modules" in key or key in OWN_NAMES]
        loose = {key: respelled(item, yes, no, word) for key, item in value.items()}
        return loose | {key: value[key] for key in own}
    if isinstance(value, list):
        return [respelled(item, yes, no, word) for item in value]
    if isinstance(value, bool):
        return yes if value else no
    if isinstance(value, str):
        return value if value.startswith("{") else word(value)
    return f"{value:_}"


@each_sample
@pytest.mark.parametrize(
    "spelling",
    [("yes", "no", str.upper), ("On", "OFF", lambda word: f" {word.replace('_', '-')} ")],
    ids=["upper", "hyphens"],
)
def test_spelling_changes_no_suite(tmp_path, sample, spelling):
    settings, path = settings_of(sample), tmp_path / "c.json"
    clean = converted(path, json.dumps(settings), KIND_OF[sample])
    loose = converted(path, json.dumps(respelled(settings, *spelling)), KIND_OF[sample])
    assert loose.suite == clean.suite
    assert [each.key for each in loose.left_out] == [each.key for each in clean.left_out]
