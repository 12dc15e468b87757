import pytest
import torch
from support.compiling import clean_compiler
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optlab.errors import InvalidError
from optlab.nn import add_lora, chunk_loss, chunked_cross_entropy, replace_linear

VOCAB, WIDTH = 301, 16


def problem(dtype=torch.float32, spread=1.0):
    torch.manual_seed(0)
    shapes = ((3, 25, WIDTH), (VOCAB, WIDTH), (VOCAB,))
    tensors = [
        torch.randn(shape) * size
        for shape, size in zip(shapes, (spread, 0.3 / spread, 1), strict=True)
    ]
    targets = torch.randint(VOCAB, (3, 25))
    targets[0, :12] = -100
    return [each.to(dtype).requires_grad_() for each in tensors], targets


def exact(tensors, targets, scale=1.0, softcap=None, reduction="mean"):
    tensors = [each.detach().double().requires_grad_() for each in tensors]
    logits = F.linear(*tensors) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)
    return [loss, *torch.autograd.grad(loss, tensors)]


def chunked(tensors, targets, function=chunked_cross_entropy, loss_scale=1.0, **options):
    loss = function(tensors[0], tensors[1], targets, tensors[2], **options)
    return [
        loss,
        *(x.double() / loss_scale for x in torch.autograd.grad(loss * loss_scale, tensors)),
    ]


def worst(found, expected):
    return max(
        float((a - b).detach().norm() / b.detach().norm())
        for a, b in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.25}, {"softcap": 2.0, "scale": 3.0}, {"reduction": "sum"}], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 1e-6), (torch.bfloat16, 1e-2)]
)
def test_loss_and_gradients_match_float64(dtype, tolerance, options):
    tensors, targets = problem(dtype)
    for size in (None, 1, 1000):
        found = chunked(tensors, targets, chunk_size=size, **options)
        assert worst(found, exact(tensors, targets, **options)) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 1e-3)])
def test_autocast_rounds_the_products(dtype, tolerance):
    tensors, targets = problem()
    with torch.autocast("cpu", dtype):
        found = chunked(tensors, targets, loss_scale=2.0**16)
    assert found[0].dtype == torch.float32
    assert 1e-5 < worst(found, exact(tensors, targets)) < tolerance


def test_fp16_neither_overflows_in_a_chunk_nor_loses_rare_words():
    hidden = torch.full((1, 2048, 4), 200.0, requires_grad=True)
    bias = torch.tensor([0.0, 0.0, -17.0], requires_grad=True)
    tensors, targets = (
        [hidden, torch.zeros(3, 4, requires_grad=True), bias],
        hidden[..., 0].long() * 0,
    )
    with torch.autocast("cpu", torch.float16):
        found = chunked(tensors, targets, chunk_size=2048)
    torch.testing.assert_close(found[2], exact(tensors, targets)[2], rtol=1e-2, atol=0)


def test_with_every_target_ignored_it_does_what_torch_does():
    tensors, targets = problem()
    loss, *gradients = chunked(tensors, targets.fill_(-100))
    assert loss.isnan()
    assert not any(each.any() for each in gradients)


def test_a_target_outside_the_vocabulary_and_other_shapes_raise():
    (hidden, weight, _), targets = problem()
    with pytest.raises(RuntimeError, match="out of bounds"):
        chunked_cross_entropy(hidden, weight, targets.fill_(VOCAB))
    with pytest.raises(ValueError, match=r"\(3, 25, 16\), \(301, 16\) and \(25, 3\)"):
        chunked_cross_entropy(hidden, weight, targets.T)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.products = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        self.products += func.overloadpacket.__name__ in ("mm", "addmm")
        return output


@pytest.mark.parametrize(
    ("trains", "products"), [((True, True), 3), ((True, False), 2), ((False, False), 1)]
)
def test_llamas_head_takes_no_values_no_whole_logits_and_no_product_twice(trains, products):
    with FakeTensorMode():
        hidden = torch.empty(4, 2048, 64, requires_grad=trains[0])
        weight = torch.empty(128_256, 64, requires_grad=trains[1])
        with Watch() as watch:
            loss = chunked_cross_entropy(hidden, weight, torch.empty(4, 2048, dtype=torch.long))
            if loss.requires_grad:
                loss.backward()
    assert (watch.largest, watch.products) == (1024 * 128_256, 8 * products)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)) / 4)


def flat(logits, targets):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


LOSSES = {
    "nanogpt": flat,
    "shifted": lambda x, y: flat(x[..., :-1, :].contiguous(), y[:, 1:].contiguous()),
    "classes second": lambda x, y: nn.CrossEntropyLoss(reduction="sum")(x.transpose(1, 2), y),
    "masked": lambda x, y: F.cross_entropy(x[y > 100], y[y > 100]),
    "last token": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1], ignore_index=int(y[0, -1])),
    "padded vocabulary": lambda x, y: flat(x[:, :, :290].contiguous(), y % 290),
    "soft cap": lambda x, y: flat(torch.tanh(x * 2 / 3.0) * 3.0, y),
    "bias": lambda x, y: flat(x / 2 + torch.linspace(0, 1, VOCAB, dtype=x.dtype)[None], y),
}


def values(model, loss, batch):
    value = loss(model, batch)
    return [value, *torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad])]


@pytest.mark.parametrize("name", LOSSES)
def test_an_unchanged_loss_is_chunked_exactly(name):
    torch.manual_seed(0)
    model, batch = Model().double(), torch.randint(VOCAB, (2, 8, 12))

    def loss(model, batch):
        return LOSSES[name](model(batch[0]), batch[1])

    expected, logits = values(model, loss, batch), model(batch[0])
    with Watch() as watch:
        found = values(model, chunk_loss(model, loss), batch)
    assert worst(found, expected) < 1e-13
    assert watch.largest == VOCAB * WIDTH
    assert torch.equal(model(batch[0]), logits)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_into_one_graph_and_saves_no_logits(backend):
    torch.manual_seed(0)
    model, batch, saved = Model(), torch.randint(VOCAB, (2, 8, 40)), []
    loss = chunk_loss(model, lambda m, b: LOSSES["soft cap"](m(b[0]).float(), b[1]))
    with clean_compiler(), torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(loss, backend=backend, fullgraph=True)
        assert worst(values(model, compiled, batch), values(model, loss, batch)) < 2e-2
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), int):
            compiled(model, batch)
    assert sum(saved) < 8 * 40 * VOCAB / 2


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(), "applies logsumexp"),
        (lambda x, y: F.nll_loss(F.log_softmax(x, -1).transpose(1, 2), y), "applies log_softmax"),
        (lambda x, y: F.cross_entropy(x[0], y[0], label_smoothing=0.1), "label_smoothing"),
        (lambda x, y: flat(x * torch.ones(()), y), "a product with a tensor"),
        (lambda x, y: flat(x.view(8, -1), y), "a reshape across the vocabulary"),
        (lambda x, y: y.sum(), "never passes"),
    ],
)
def test_another_use_of_the_logits_is_refused_by_name(loss, words):
    model = Model()
    with pytest.raises(InvalidError, match=words):
        chunk_loss(model, lambda m, b: loss(m(b[0]), b[1]))(model, torch.ones(2, 8, 12).long())


def test_a_head_that_is_no_plain_linear_layer_is_refused():
    model = Model()
    model.head = nn.Linear(WIDTH, VOCAB)
    replace_linear(model, "bitnet", include=["head"])
    with pytest.raises(InvalidError, match="head, is a BitLinear"):
        chunk_loss(model, flat)


def test_lora_may_leave_the_head_frozen_or_train_it_but_not_adapt_it():
    pytest.importorskip("peft")
    batch = torch.randint(VOCAB, (2, 8, 12))

    def loss(model, batch):
        return flat(model(batch[0]), batch[1])

    for options in ({}, {"modules_to_save": ["head"]}):
        add_lora(model := Model(), targets=["mix"], **options)
        expected = values(model, loss, batch)
        torch.testing.assert_close(values(model, chunk_loss(model, loss), batch), expected)
    add_lora(model := Model(), targets=["head"])
    with pytest.raises(InvalidError, match="head, has an adapter"):
        chunk_loss(model, loss)


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": VOCAB}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
FAMILIES = {
    "gpt2": {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": VOCAB},
    "llama": SMALL,
    "phi": SMALL,  # with a bias
    "gemma2": SMALL | {"final_logit_softcapping": 0.2},
    "cohere": SMALL | {"logit_scale": 5.0},
    "granite": SMALL | {"logits_scaling": 0.2},
    "t5": {
        "d_model": 32,
        "d_ff": 32,
        "num_layers": 1,
        "vocab_size": VOCAB,
        "decoder_start_token_id": 0,
    },
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCAB},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_models_keep_their_own_loss(family):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config).eval()
    getattr(model, "final_logits_bias", torch.zeros(1)).normal_()

    def loss(model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    tokens = torch.randint(3, VOCAB, (2, 12))
    expected = values(model, loss, tokens)
    torch.testing.assert_close(values(model, chunk_loss(model, loss), tokens), expected)
