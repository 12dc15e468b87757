import copy
import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from optlab.data import hub
from optlab.errors import InputError, InvalidError
from optlab.workloads.reference import build

transformers = pytest.importorskip("transformers")

GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 64, "n_positions": 32, "vocab_size": 256}


def fetch(workload, indices=(0, 1)):
    return workload.collate(workload.val.__getitems__(list(indices)))


def from_hub(name):
    """Skips where the model is neither cached nor to be had."""
    try:
        found = hub.model(name)
        transformers.utils.cached_file(name, "model.safetensors", revision=found.commit)
    except (InputError, OSError) as error:
        pytest.skip(f"{name} cannot be had: {error}")
    return name


@pytest.fixture
def saved(tmp_path):
    config = transformers.GPT2Config(**GPT2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    return model, {"model": str(tmp_path / "model"), "tokenizer": "byte", "size": "tiny"}


def test_gpt_computes_what_gpt2_does():
    ours = build("gpt", size="tiny", bias=True, vocab=256).model
    config = transformers.GPT2Config(**GPT2, activation_function="gelu")
    theirs = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for (name, to), source in zip(theirs.named_parameters(), ours.parameters(), strict=True):
            source.normal_(std=0.2)
            to.copy_(source.T if ".h." in name and to.ndim == 2 else source)
    tokens = torch.randint(256, (2, 32))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("options", [{}, {"kv_heads": 2, "rotary_base": 500_000.0}], ids=str)
def test_llama_computes_what_transformers_does(options):
    ours = build("llama", size="tiny", vocab=256, heads=4, **options).model
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    shape["num_key_value_heads"] = options.get("kv_heads", 4)
    shape["rope_theta"] = options.get("rotary_base", 10_000.0)
    config = transformers.LlamaConfig(**shape, num_hidden_layers=2, vocab_size=256)
    theirs = transformers.LlamaForCausalLM(config)

    def norms_last(model):
        return sorted(model.parameters(), key=lambda parameter: -parameter.ndim)

    with torch.no_grad():
        for to, source in zip(norms_last(theirs), norms_last(ours), strict=True):
            to.copy_(source.normal_(std=0.2))
    tokens = torch.randint(256, (2, 32))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


def test_a_cast_gives_the_rotary_angles_of_a_model_built_in_that_dtype(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=1, vocab_size=256)
    config.save_pretrained(tmp_path)
    built = build("hf", model=str(tmp_path), tokenizer="byte", pretrained=False).model
    ours = copy.deepcopy(built).bfloat16()
    theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    inputs = torch.zeros(1, dtype=torch.bfloat16), torch.arange(1024)[None]
    angles = [model.model.rotary_emb(*inputs) for model in (ours, theirs)]
    torch.testing.assert_close(*angles, rtol=0, atol=0)
    assert (ours.dtype, built.dtype) == (torch.bfloat16, torch.float32)
    assert all(buffer.is_meta for buffer in ours.to("meta", torch.float16).buffers())


def test_a_folder_loads_in_fp32_ready_to_train(saved):
    original, options = saved
    workload = build("hf", **options)
    assert workload.model.training
    assert workload.blocks == list(workload.model.transformer.h)
    assert workload.model.lm_head.weight is workload.model.transformer.wte.weight
    torch.testing.assert_close(workload.model.state_dict(), original.float().state_dict())


def test_from_config_is_seeded_and_takes_changes(saved):
    def weights(seed):
        torch.manual_seed(seed)
        workload = build("hf", **saved[1], pretrained=False, config={"n_layer": 3})
        assert len(workload.blocks) == 3
        return workload.model.lm_head.weight

    assert weights(0).dtype == torch.float32
    assert torch.equal(weights(0), weights(0))
    assert not torch.equal(weights(0), weights(1))


def test_the_meta_device_reads_no_weights(saved, tmp_path):
    (tmp_path / "model" / "model.safetensors").write_text("damaged")
    with torch.device("meta"):
        model = build("hf", **saved[1]).model
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.num_parameters() == saved[0].num_parameters()
    with pytest.raises(InputError, match="cannot be loaded"):
        build("hf", **saved[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 33}, "context is 33, but .* has 32 positions"),
        ({"config": {"n_layers": 1}}, "Did you mean 'n_layer'"),
        ({"config": {"n_layer": 3}}, r"no weights of the right shape for transformer\.h\.2"),
        ({"config": {"n_positions": 64}}, r"no weights of the right shape for transformer\.wpe"),
        ({"config": {"vocab_size": 100}}, "the data holds token .* has only 100"),
    ],
)
def test_options_that_do_not_fit_the_model(saved, options, message):
    with pytest.raises(InputError, match=message):
        build("hf", **saved[1], **options)


def test_an_encoder_is_refused_since_it_would_see_its_targets(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="is an encoder"):
        build("hf", model=str(tmp_path), tokenizer="byte", pretrained=False)


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(InputError, match="set trust_remote_code"):
        build("hf", model=str(tmp_path), tokenizer="byte", pretrained=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_attention_kernel_is_held_to(saved):
    plain, flash = (build("hf", **saved[1], attention=kernel) for kernel in ("math", "flash"))
    batch = fetch(plain)
    with pytest.raises(InvalidError, match="attention: flash"):  # It has no dropout on a CPU.
        flash.loss(flash.model, batch)
    expected = saved[0].float().eval()(batch[0]).logits
    for workload in (plain, flash):
        torch.testing.assert_close(workload.predict(workload.model.eval(), batch), expected)


PROSE = "The capital of France is Paris, and the capital of Italy is Rome.\n" * 30


def test_distilgpt2_gives_the_librarys_own_loss(tmp_path):
    name = from_hub("distilbert/distilgpt2")
    (tmp_path / "a.txt").write_text(PROSE)
    workload = build("hf", model=name, data=str(tmp_path / "a.txt"), size="tiny")
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(PROSE).input_ids[:17]])
    batch = workload.collate([workload.train[0]])
    assert torch.equal(batch[0], ids[:, :-1])
    with torch.no_grad():
        loss = workload.loss(workload.model.eval(), batch)
        torch.testing.assert_close(loss, workload.model(ids, labels=ids).loss)
    assert loss < 5, "random weights would give 10.8"
    borrowed = build("gpt", size="tiny", data=str(tmp_path / "a.txt"), tokenizer=name, context=16)
    assert torch.equal(borrowed.train[0][0], batch[0][0])
    assert borrowed.model.head.out_features == 50257


def test_t5_on_pairs_gives_the_librarys_own_loss(tmp_path):
    name = from_hub("google-t5/t5-small")
    prompts = ["translate English to German: Thank you.", "translate English to German: The house"]
    completions = ["Vielen Dank.", "Das Haus"]
    path = tmp_path / "a.jsonl"
    records = zip(prompts, completions, strict=True)
    path.write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in records))
    workload = build("hf", model=name, data=str(path), val_data=str(path), size="tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = tokenizer(prompts, text_target=completions, padding=True, return_tensors="pt")
    theirs["labels"][theirs["labels"] == tokenizer.pad_token_id] = -100
    batch = fetch(workload)
    with torch.no_grad():
        loss = workload.loss(workload.model.eval(), batch)
        torch.testing.assert_close(loss, workload.model(**theirs).loss)
    assert loss < 1.5
    assert workload.count(batch) == (theirs["labels"] != -100).sum()
    assert workload.tokens(batch) == workload.count(batch) + theirs["attention_mask"].sum()
    assert len(workload.blocks) == 12


def test_seq2seq_on_a_stream_continues_each_window(tmp_path):
    shape = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**shape, vocab_size=200, decoder_start_token_id=0)
    config.save_pretrained(tmp_path)
    np.save(tmp_path / "ids.npy", np.arange(200))
    data = str(tmp_path / "ids.npy")
    workload = build("hf", model=str(tmp_path), pretrained=False, data=data, context=4)
    inputs, targets = batch = fetch(workload, range(len(workload.val)))
    assert torch.cat(batch, 1).flatten().tolist() == list(range(180, 196))
    logits = workload.model.eval()(input_ids=inputs, labels=targets).logits
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    torch.testing.assert_close(workload.loss(workload.model, batch), expected)
