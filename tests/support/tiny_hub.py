"""Folders of tiny Hugging Face models with their tokenizers, and records to train them on."""

import json

import pytest
import torch

TEMPLATE = (
    "{% for turn in messages %}{{ '<s>' + turn.role + '\\n' }}"
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content + '</s>\\n' }}"
    "{% endgeneration %}{% else %}{{ turn.content + '</s>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)
UNMARKED = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES["num_attention_heads"] = 2
GOOD, BAD = ("good", "great", "fine", "lovely"), ("bad", "awful", "poor", "dull")
THINGS = ("film", "book", "meal", "song", "trip", "play", "room", "show", "game", "talk")


def llama(folder, template=UNMARKED):
    """With a tokenizer of bytes."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    config = transformers.LlamaConfig(**SIZES, vocab_size=len(tokenizer))
    return _saved(folder, transformers.LlamaForCausalLM, config, tokenizer)


def bert(folder):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "the", "was", *GOOD, *BAD, *THINGS]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    config = transformers.BertConfig(**SIZES, vocab_size=len(words), initializer_range=0.1)
    return _saved(folder, transformers.BertForMaskedLM, config, tokenizer)


def _saved(folder, kind, config, tokenizer):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def reviews():
    """Sorted by class, as such files often are."""
    return [
        {"text": f"the {thing}, was {word}", "label": label}
        for label, words in (("pos", GOOD), ("neg", BAD))
        for word in words
        for thing in THINGS
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def whole_batch(data):
    return data.__getitems__(range(len(data))).batch
