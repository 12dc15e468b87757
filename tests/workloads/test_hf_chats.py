import csv
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from support import tiny_hub
from support.tiny_hub import chat, whole_batch, write_lines
from support.trials import cell, trial

from optlab.errors import InputError
from optlab.launch.provenance import edits
from optlab.workloads.reference import build

transformers = pytest.importorskip("transformers")

CHATS = [chat("Hi", "Hello é", "And?", " more\n"), chat("2+2?", "4"), chat("assistant", "user")]
SINGLE = [chat(f"Say\n{n}", "x" * n) for n in range(1, 21)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_hub.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "chats.jsonl", [{"messages": each} for each in SINGLE])


def built(model, data, **options):
    return build("hf", model=model, data=str(data), val_data=str(data), **{"context": 96} | options)


def expected(name, chats, template=tiny_hub.TEMPLATE):
    """transformers' own tokens, and labels from its own mask."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    theirs = tokenizer.apply_chat_template(
        chats,
        chat_template=template,
        return_assistant_tokens_mask=True,
        padding=True,
        return_tensors="pt",
    )
    labels = theirs["input_ids"].masked_fill(theirs.pop("assistant_masks") == 0, -100)
    return {**theirs, "labels": labels}


def assert_same_tokens(batch, theirs):
    for at, length in enumerate(theirs["attention_mask"].sum(1) - 1):
        assert torch.equal(batch[0][at, :length], theirs["input_ids"][at, :length])
        assert torch.equal(batch[1][at, :length], theirs["labels"][at, 1 : length + 1])
        assert (batch[1][at, length:] == -100).all()


def counted_text(model, workload):
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    return [decode(row[row != -100]) for row in whole_batch(workload.val)[-1]]


@pytest.mark.parametrize("marked", [False, True])
def test_tokens_mask_and_loss_are_those_of_transformers(model, tmp_path, marked):
    (tmp_path / "t.jinja").write_text(tiny_hub.TEMPLATE)
    data = write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in CHATS])
    workload = built(model, data, template=str(tmp_path / "t.jinja") if marked else None)
    batch, theirs = whole_batch(workload.train), expected(model, CHATS)
    assert_same_tokens(batch, theirs)
    assert 0 <= batch[0].shape[1] - (theirs["input_ids"].shape[1] - 1) < 8
    assert workload.train[1][0].shape == (32,), "a batch is padded to its own longest record"
    torch.testing.assert_close(workload.loss(workload.model, batch), workload.model(**theirs).loss)


def sharegpt(turns):
    names = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[x["role"]], "value": x["content"]} for x in turns]}


def alpaca(turns):
    instruction, extra = turns[0]["content"].split("\n")
    return {"instruction": instruction, "input": extra, "output": turns[1]["content"]}


FORMS = {
    "messages": lambda turns: {"messages": turns},
    "sharegpt": sharegpt,
    "alpaca": alpaca,
    "lists": lambda turns: {"prompt": turns[:1], "completion": turns[1:]},
}


def write(path, records):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        rows = [[x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in records]
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([map(str.title, records[0]), *rows])
    else:
        path.write_text(json.dumps(records, indent=1))
    return path


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_file_gives_the_same_tokens(model, tmp_path, form, suffix):
    data = write(tmp_path / f"a{suffix}", [FORMS[form](each) for each in SINGLE])
    assert_same_tokens(whole_batch(built(model, data).train), expected(model, SINGLE))


@pytest.mark.parametrize("saved", [False, True])
def test_a_data_set_in_a_folder(model, tmp_path, monkeypatch, saved):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    (folder := tmp_path / "set").mkdir()
    splits = {"train": SINGLE, "test": CHATS}
    splits = {name: [{"messages": each} for each in chats] for name, chats in splits.items()}
    if saved:
        parts = {name: datasets.Dataset.from_list(records) for name, records in splits.items()}
        datasets.DatasetDict(parts).save_to_disk(folder)
    else:
        for name, records in splits.items():
            write_lines(folder / f"{name}.jsonl", records)
    options = {"model": model, "data": str(folder), "context": 96, "val_split": "test"}
    workload = build("hf", **options, split="train[:5]")
    assert_same_tokens(whole_batch(workload.train), expected(model, SINGLE[:5]))
    assert_same_tokens(whole_batch(workload.val), expected(model, CHATS))
    assert len(workload.train) == 5
    with pytest.raises(InputError, match="dev"):
        build("hf", **options, split="dev")
    planned = cell({"name": "hf", **options})
    assert edits(planned) == []
    (folder / "README.md").write_text("edited")
    assert edits(planned) == [f"{folder} changed"]


def test_only_the_completion_of_a_conversational_pair_counts(model, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": CHATS[0][:3], "completion": CHATS[0][3:]}])
    assert counted_text(model, built(model, data)) == [" more\n</s>\n"]
    assert counted_text(model, built(model, data, loss_on="all"))[0].startswith("user\nHi</s>")


def test_a_template_that_rewrites_earlier_turns(model, tmp_path):
    """As those of reasoning models do, which keep the thoughts of the last turn alone."""
    thinking = tiny_hub.UNMARKED.replace("'assistant' %}", "'assistant' %}{{ '(hm)' * loop.last }}")
    (tmp_path / "t.jinja").write_text(thinking)
    data = write_lines(tmp_path / "a.jsonl", [{"messages": chat("a", "one", "b", "two")}])
    workload = built(model, data, template=str(tmp_path / "t.jinja"))
    assert counted_text(model, workload) == ["one</s>(hm)two</s>\n"]


def test_plain_pairs_keep_their_tokens_unless_a_template_is_asked_for(model, tmp_path):
    pairs = [{"prompt": a["content"], "completion": b["content"]} for a, b in SINGLE]
    data = write_lines(tmp_path / "a.jsonl", pairs)
    plain = built(model, data, context=16)
    assert counted_text(model, plain)[1] == "xx</s>"
    assert plain.train.summary.cut == 10
    by_record = built(model, data, context=16, pad_multiple=16)
    torch.testing.assert_close(whole_batch(by_record.train), whole_batch(plain.train))
    templated = built(model, data, template="tokenizer")
    assert_same_tokens(whole_batch(templated.train), expected(model, SINGLE))


def test_packing_changes_no_loss_or_gradient(model, chats):
    found = []
    for workload in (built(model, chats), built(model, chats, packing=True)):
        batch = whole_batch(workload.train)
        (loss := workload.loss(workload.model, batch)).backward()
        found.append([loss, workload.count(batch), [p.grad for p in workload.model.parameters()]])
    torch.testing.assert_close(*found)
    assert batch[0].shape[1] == 96
    assert len(batch[0]) <= workload.train.summary.tokens // 96 + 2


@pytest.mark.parametrize("packing", [False, True])
def test_chunked_cross_entropy_gives_the_same_losses(model, chats, packing):
    workload = {"name": "hf", "model": model, "data": chats, "context": 96, "packing": packing}
    full, chunked = (trial(workload, {"steps": 2}, cross_entropy=x) for x in ("full", "chunked"))
    assert chunked.status == "ok"
    assert chunked.losses == pytest.approx(full.losses, rel=1e-5)


def test_packing_is_refused_where_records_would_see_each_other(model, chats, tmp_path):
    transformers.BloomConfig(vocab_size=258, hidden_size=16, n_layer=1, n_head=2).save_pretrained(
        tmp_path / "bloom"
    )
    with pytest.raises(InputError, match="lets packed records see each other"):
        built(str(tmp_path / "bloom"), chats, tokenizer=model, pretrained=False, packing=True)


def test_cut_records_are_reported_and_lora_lowers_the_loss(model, chats):
    workload = {"name": "hf", "model": model, "data": chats, "context": 40}
    result = trial(
        workload, {"eval_every": 4}, adapter="lora", optimizer={"name": "adamw", "lr": 0.01}
    )
    assert result.status == "ok"
    theirs = expected(model, SINGLE)
    cut = int((theirs["attention_mask"].sum(1) > 40).sum())
    counted = int((theirs["labels"][:, :40] != -100).sum())
    assert (result.details["data"]["cut"], result.details["data"]["loss_tokens"]) == (cut, counted)
    assert any(f"{cut} of 20 records were cut" in note for note in result.notes)
    assert result.val_loss < result.curves["val_loss"].values[0]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"messages": SINGLE[-1]}], {"context": 26}, "context is 26.*longest record has 47"),
        ([{"messages": chat("alone")}], {}, "no record has an assistant's turn"),
        ([{"messages": SINGLE[0]}, {"messages": "hi"}], {}, r"l:2: 'messages' must be a list"),
        ([{"messages": [{"role": "elf", "content": ""}]}], {}, r"l:1: message 1 .* role 'elf'"),
        ([{"messages": [{"role": "user"}]}], {}, r"l:1: message 1 .* has no 'content'"),
        ([{"messages": SINGLE[0]}], {"tokenizer": "byte"}, "byte cannot read messages"),
        ([{"messages": SINGLE[0]}], {"template": "llama3"}, "must be tokenizer, chatml or"),
        ([{"messages": SINGLE[0]}], {"split": "train"}, "split needs a data set"),
        ([{"text": "a"}], {"packing": True}, "packing has no effect"),
        ([{"question": "a"}], {}, r"l:1: has neither.*\['question'\]"),
    ],
)
def test_faults_stop_the_suite_as_it_loads(model, tmp_path, records, options, message):
    data = write_lines(tmp_path / "a.jsonl", records)
    with pytest.raises(InputError, match=message):
        cell({"name": "hf", "model": model, "data": data, **options})


def test_a_base_model_needs_a_template_and_editing_one_changes_the_id(tmp_path, chats):
    base = tiny_hub.llama(tmp_path / "base", template=None)
    options = {"name": "hf", "model": base, "data": chats, "context": 96}
    with pytest.raises(InputError, match="has no chat template"):
        cell(options)
    assert counted_text(base, built(base, chats, template="chatml"))[0] == "x<|im_end|>\n"
    ids = set()
    for template in (tiny_hub.UNMARKED, "!" + tiny_hub.UNMARKED):
        Path(base, "chat_template.jinja").write_text(template)
        ids.add((cell(options).workload.id, cell({"name": "hf", "model": base}).workload.id))
    assert [len(set(each)) for each in zip(*ids, strict=True)] == [2, 1]


@pytest.mark.slow
def test_the_parent_tokenizes_without_importing_torch(model, chats):
    suite = {"workload": {"name": "hf", "model": model, "data": chats, "context": 8}}
    code = f"""
import sys
from optlab.config.suite import load_suite
try:
    load_suite({suite!r})
except ValueError as error:
    print(error, "torch" in sys.modules)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "context is 8" in said
    assert said.endswith("False\n")


@pytest.mark.slow
def test_smollm2_gets_its_own_template_and_learns_with_lora(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    own = transformers.AutoTokenizer.from_pretrained(name)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{message['content'] + '<|im_end|>\n'}}"
    marked = own.chat_template.replace(
        turn,
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
        f"{{% generation %}}{body}{{% endgeneration %}}{{% else %}}{body}{{% endif %}}",
    )
    chats = [
        chat(f"Name a {x}.", f"Arr, no {x}!", "Why?", "Arr, it sank.") for x in tiny_hub.THINGS
    ]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    theirs = expected(name, chats, marked)
    assert theirs["input_ids"][0].tolist() == own.apply_chat_template(chats[0])["input_ids"]
    assert_same_tokens(whole_batch(built(name, data).train), theirs)
    workload = {"name": "hf", "model": name, "data": data, "context": 96}
    train = {"steps": 6, "batch_size": 1, "eval_every": 2}
    result = trial(workload, train, adapter="lora", optimizer={"name": "adamw", "lr": 2e-3})
    print(result.curves["val_loss"], result.notes)
    assert result.val_loss < 0.7 * result.curves["val_loss"].values[0]
