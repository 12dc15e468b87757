import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny_hub
from support.tiny_hub import SIZES, reviews, whole_batch, write_lines
from support.trials import cell, host, trial
from typer.testing import CliRunner

import optlab
from optlab.cli import app
from optlab.errors import InputError
from optlab.nn import add_lora, cast_trainable, prepare_kbit
from optlab.nn.casting import cast_weights
from optlab.plan.rows import plan_rows
from optlab.worker.estimate.shapes import shapes_of
from optlab.workloads.reference import build

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_hub.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_hub.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Text", "Label"), *(each.values() for each in reviews())])
    return str(tmp_path / "reviews.csv")


def planned(workload, **axes):
    return plan_rows([cell({"name": "hf", **workload}, **axes)], host(), shapes_of)[0]


def trainable(model):
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_classifier_learns_a_table(bert, table, adapter):
    workload = {"name": "hf", "model": bert, "task": "classification", "data": table}
    train, optimizer = {"steps": 50, "batch_size": 16}, {"name": "adamw", "lr": 0.01}
    result = trial(workload, train, adapter=adapter, optimizer=optimizer)
    assert (result.status, result.reason) == ("ok", None)
    assert result.metrics["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_pairs_of_texts_give_the_librarys_own_loss(request, tmp_path, name):
    first, second = ["the film was good", "bad", "the book"], ["fine", "the show was dull", "poor"]
    rows = zip(first, second, [10, "2", 2.0], strict=True)
    data = write_lines(tmp_path / "a.jsonl", [{"text": a, "b": b, "y": y} for a, b, y in rows])
    model = request.getfixturevalue(name)
    options = {"data": data, "val_data": data, "pair_field": "b", "label_field": "y", "context": 8}
    workload = build("hf", model=model, task="classification", **options)
    assert workload.model.config.id2label == {0: "2", 1: "10"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    theirs = tokenizer(
        first, second, padding=True, truncation=True, max_length=8, return_tensors="pt"
    )
    loss = workload.model.eval()(**theirs, labels=torch.tensor([1, 0, 0])).loss
    torch.testing.assert_close(workload.loss(workload.model, whole_batch(workload.val)), loss)


def test_a_trained_head_keeps_its_classes(bert, table, tmp_path):
    labels = {"id2label": {0: "POS", 1: "other", 2: "NEG"}}
    trained = transformers.AutoModelForSequenceClassification.from_pretrained(bert, **labels)
    trained.save_pretrained(tmp_path / "trained")
    options = {"tokenizer": bert, "task": "classification", "data": table, "val_data": table}
    workload = build("hf", model=str(tmp_path / "trained"), **options)
    assert torch.equal(workload.model.classifier.weight, trained.classifier.weight)
    assert whole_batch(workload.val)[-1].tolist() == [0] * 40 + [2] * 40


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "a", "a"], "every text has the same label"),
        (["caf\u00e9", "cafe\u0301"], "every text has the same label"),
        (["pos", "neg", "NEG"], r"l:3: the label 'NEG' looks like the earlier 'neg'"),
        (["a", "", "b"], r"l:2: 'label' is empty"),
        ([1, 0, 0.5], r"l:3: 'label' must be one class"),
        (range(30), "30 different values"),
    ],
)
def test_bad_labels(bert, tmp_path, labels, message):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "good", "label": x} for x in labels])
    with pytest.raises(InputError, match=message):
        cell({"name": "hf", "model": bert, "task": "classification", "data": data})


def test_a_labelled_table_for_a_causal_model_gets_a_warning(llama, table):
    result = trial({"name": "hf", "model": llama, "data": table, "context": 8}, {"steps": 2})
    assert any("set task to classification" in note for note in result.notes)


def test_masking_follows_berts_shares_and_gives_the_librarys_own_loss(bert, table):
    workload = build("hf", model=bert, task="masked", data=table, context=32)
    inputs, targets = batch = whole_batch(workload.train)
    assert (inputs[:, 0].unique().tolist(), inputs[:, -1].unique().tolist()) == ([2], [3])
    chosen = targets != -100
    assert targets[chosen].min() > 4, "no special token is a target"
    assert chosen.sum() / (chosen | (inputs > 4)).sum() == pytest.approx(0.15, abs=0.015)
    assert (inputs[chosen] == 4).float().mean() == pytest.approx(0.8, abs=0.04)
    assert (inputs == targets).sum() / chosen.sum() == pytest.approx(0.1, abs=0.03)
    torch.testing.assert_close(whole_batch(workload.train), batch)
    loss = workload.model.eval()(input_ids=inputs, labels=targets).loss
    torch.testing.assert_close(workload.loss(workload.model, batch), loss)


def test_images_in_folders_are_processed_as_the_model_asks(tmp_path):
    pillow, generator = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for split in ("train", "test"):
        for name, level in (("dark", 0), ("light", 128)):
            (folder := tmp_path / "set" / split / name).mkdir(parents=True)
            for at in range(4):
                pixels = generator.integers(level, level + 128, (20 + at, 24, 3), np.uint8)
                pillow.fromarray(pixels).convert("L" if at else "RGB").save(folder / f"{at}.PNG")
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(settings))
    options = {
        "model": str(tmp_path / "vit"),
        "task": "classification",
        "data": str(tmp_path / "set"),
    }
    pixels, labels = whole_batch(build("hf", **options).val)
    images = [pillow.open(x).convert("RGB") for x in sorted(tmp_path.glob("set/test/*/*"))]
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "vit")
    torch.testing.assert_close(pixels, processor(images, return_tensors="pt")["pixel_values"])
    assert labels.tolist() == [0] * 4 + [1] * 4
    result = trial(
        {"name": "hf", **options}, adapter="lora", optimizer={"name": "adamw", "lr": 0.01}
    )
    assert result.metrics["accuracy"] == 1
    (tmp_path / "set" / "train" / "dark" / "0.PNG").write_text("damaged")
    assert "0.PNG: is not a readable image" in planned(options)["reason"]


def test_lora_trains_what_peft_trains_in_a_classifier():
    config = transformers.DistilBertConfig(
        n_layers=1, dim=32, hidden_dim=64, n_heads=2, vocab_size=9
    )
    ours, theirs = (transformers.DistilBertForSequenceClassification(config) for _ in range(2))
    add_lora(ours)
    targets = ["q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2"]
    theirs = peft.get_peft_model(
        theirs, peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets)
    )
    assert trainable(ours) == trainable(theirs)
    assert ours.classifier.weight.requires_grad


def test_fused_experts_are_listed_as_skipped_and_adapted_when_named(tmp_path):
    config = transformers.MixtralConfig(**SIZES, vocab_size=256, num_key_value_heads=2)
    assert "model.layers.0.mlp.experts" in add_lora(transformers.MixtralForCausalLM(config)).skipped
    add_lora(ours := transformers.MixtralForCausalLM(config), targets=["q_proj", "experts"])
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    settings = peft.LoraConfig(target_modules=["q_proj"], target_parameters=fused)
    assert trainable(ours) == trainable(
        peft.get_peft_model(transformers.MixtralForCausalLM(config), settings)
    )
    config.save_pretrained(tmp_path)
    workload = {"name": "hf", "model": str(tmp_path), "pretrained": False, "tokenizer": "byte"}
    result = trial(workload, {"steps": 2}, adapter={"name": "lora", "targets": ["experts"]})
    assert (result.status, result.reason) == ("ok", None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_keeps_in_fp32_what_transformers_keeps(tmp_path, dtype):
    shape = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    kind = transformers.T5ForConditionalGeneration
    kind(transformers.T5Config(**shape)).save_pretrained(tmp_path)
    theirs = kind.from_pretrained(tmp_path, dtype=dtype).state_dict()
    torch.testing.assert_close(
        cast_weights(kind.from_pretrained(tmp_path), dtype).state_dict(), theirs
    )
    frozen = kind.from_pretrained(tmp_path).requires_grad_(False)
    torch.testing.assert_close(cast_trainable(frozen, dtype).state_dict(), theirs)


def test_no_hub_kernel_replaces_a_forward_pass(llama):
    assert not getattr(build("hf", model=llama, tokenizer="byte").model, "use_kernels", False)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    logits = prepare_kbit(model.train()).eval()(torch.tensor([[1, 2]])).logits
    assert logits.dtype == torch.bfloat16


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_checkpoint_loads_as_it_is_and_plans_as_what_it_is(llama, tmp_path, bits):
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    load = transformers.AutoModelForCausalLM.from_pretrained
    saved = load(llama, quantization_config=settings, device_map="cpu")
    saved.save_pretrained(tmp_path)
    options = {"model": str(tmp_path), "tokenizer": "byte", "context": 8}
    ours = build("hf", **options).model.state_dict()
    torch.testing.assert_close(ours, saved.state_dict(), rtol=0, atol=0)
    for precision in ("fp32", "bf16-true"):
        result = trial({"name": "hf", **options}, {"steps": 2}, adapter="lora", precision=precision)
        assert (result.status, result.reason) == ("ok", None)
        row = planned(options, adapter="lora", precision=precision)
        assert row["weight_bytes"] == result.memory.weight_bytes
    assert "Add adapter: lora" in planned(options)["reason"]


@pytest.mark.parametrize(
    ("name", "options", "axes"),
    [
        ("bert", {}, {}),
        ("llama", {"task": "masked"}, {}),
        ("llama", {"task": "seq2seq"}, {}),
        ("llama", {"context": 4096}, {}),
        ("llama", {"config": {"num_layer": 1}}, {}),
        ("llama", {}, {"adapter": {"name": "lora", "targets": ["c_attn"]}}),
    ],
)
def test_plan_refuses_what_a_run_refuses(request, name, options, axes):
    workload = {"model": request.getfixturevalue(name), "data": __file__, **options}
    row, result = planned(workload, **axes), trial({"name": "hf", **workload}, **axes)
    assert (row["status"], row["reason"]) == ("invalid", result.reason)


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    Path(folder := tiny_hub.bert(tmp_path), "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no vocabulary.*vocab\.txt"):
        build("hf", model=folder, task="masked")


@pytest.mark.slow
def test_distilbert_learns_a_table_and_is_ranked_by_accuracy(table, tmp_path):
    model = "distilbert/distilbert-base-uncased"
    suite = {
        "workload": {"name": "hf", "model": model, "task": "classification", "data": table},
        "train": {"steps": 30, "batch_size": 8},
        "seeds": [0],
        "matrix": {"adapter": ["none", "lora"], "optimizer": [{"name": "adamw", "lr": 2e-4}]},
    }
    optlab.run(suite, out=tmp_path / "out")
    results = [json.loads(x.read_text()) for x in tmp_path.glob("out/trials/*.json")]
    assert [each["metrics"]["accuracy"] > 0.9 for each in results] == [True, True]
    words = ["recommend", str(tmp_path / "out"), "--objective", "accuracy"]
    said = CliRunner().invoke(app, words)
    print([(each["metrics"], each["val_loss"]) for each in results], said.output)
    assert said.exit_code == 0
    assert "accuracy" in said.output
