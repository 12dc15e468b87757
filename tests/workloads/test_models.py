import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optlab import catalog
from optlab.catalog.host import Host
from optlab.errors import InputError, InvalidError
from optlab.nn import find_blocks, find_head
from optlab.workloads.reference import build

NAMES = ["gpt", "llama", "vit", "resnet", "mlp"]
ATTENDING = NAMES[:3]


def tiny(name, **options):
    torch.manual_seed(0)
    return build(name, size="tiny", **options)


def batch_of(workload, indices=range(0, 400, 100), device="cpu", dtype=torch.float32):
    batch = workload.collate(workload.train.__getitems__(list(indices)))
    return tuple(x.to(device, dtype if x.is_floating_point() else None) for x in batch)


@pytest.mark.parametrize(
    ("name", "options", "published"),
    [
        # OpenAI's checkpoints.
        ("gpt", {"size": "124m"}, 124_439_808),
        ("gpt", {"size": "355m"}, 354_823_168),
        ("gpt", {"size": "774m"}, 774_030_080),
        ("gpt", {"size": "1.5b"}, 1_557_611_200),
        # The GaLore repository's configurations, and Meta's 7B.
        ("llama", {"size": "60m"}, 58_073_600),
        ("llama", {"size": "130m"}, 134_105_856),
        ("llama", {"size": "350m"}, 367_969_280),
        ("llama", {"size": "1b", "hidden": 5461}, 1_339_082_752),
        ("llama", {"size": "7b"}, 6_738_415_616),
        ("llama", {"size": "3.2-1b"}, 1_235_814_400),
        ("llama", {"size": "3.2-3b"}, 3_212_749_824),
        ("llama", {"size": "3.1-8b"}, 8_030_261_248),
        ("llama", {"size": "3.1-70b"}, 70_553_706_496),
        ("llama", {"size": "3.1-405b"}, 405_853_388_800),
        # timm's and torchvision's tables.
        ("vit", {"size": "s16"}, 22_050_664),
        ("vit", {"size": "b16"}, 86_567_656),
        ("vit", {"size": "l16"}, 304_326_632),
        ("vit", {"size": "h14"}, 632_045_800),
        ("resnet", {"size": "18"}, 11_689_512),
        ("resnet", {"size": "50"}, 25_557_032),
        ("resnet", {"size": "152"}, 60_192_808),
    ],
)
def test_published_parameter_counts_on_the_meta_device(name, options, published):
    with torch.device("meta"):
        workload = build(name, **options)
        assert {x.device.type for x in workload.train[0]} == {"cpu"}
    assert sum(p.numel() for p in workload.model.parameters()) == published
    assert all(tensor.is_meta for tensor in workload.model.state_dict().values())


@pytest.mark.parametrize("name", NAMES)
def test_every_size_has_the_shared_structure(name):
    for size in catalog.find("workload", name).sizes:
        with torch.device("meta"):
            workload = build(name, size=size, **({} if name == "resnet" else {"depth": 2}))
        model = workload.model
        assert workload.blocks == list(model.blocks) == find_blocks(model)
        assert find_head(model) == "head"
        parts = {"attn", "mlp"} if name in ATTENDING else {"mlp"} if name == "mlp" else set()
        assert all(parts <= dict(block.named_children()).keys() for block in model.blocks)
        linears = [m for m in model.blocks.modules() if isinstance(m, nn.Linear)]
        assert all(side % 16 == 0 for linear in linears for side in linear.weight.shape)


def test_gpt_defaults_to_nanogpts_recipe():
    torch.manual_seed(0)
    model = build("gpt").model
    assert (len(model.blocks), model.blocks[0].attn.heads) == (4, 4)
    assert model.positions.weight.shape == (64, 128)
    assert model.head.weight is model.embedding.weight
    for name, weight in model.named_parameters():
        assert name.endswith("weight")
        if weight.ndim == 2:
            residual = name.endswith(("out.weight", "down.weight"))
            assert weight.std().item() == pytest.approx(
                0.02 / math.sqrt(8 if residual else 1), 0.05
            )
    tokens = torch.arange(64)[None]
    assert torch.equal(model(tokens), model(tokens))


@pytest.mark.parametrize("name", ["gpt", "vit", "mlp"])
def test_dropout_acts_in_training_alone(name):
    workload = tiny(name, dropout=0.5)
    model, batch = workload.model, batch_of(workload)
    assert workload.loss(model, batch) != workload.loss(model, batch)
    assert workload.loss(model.eval(), batch) == workload.loss(tiny(name).model, batch)


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_no_token_sees_a_later_one(name):
    model, tokens = tiny(name).model, torch.arange(32).repeat(2, 1)
    tokens[1, 20] = 50
    first, second = model(tokens)
    torch.testing.assert_close(first[:20], second[:20])
    assert (first[20:] != second[20:]).any(-1).all()


def test_vit_matches_torchs_encoder_on_convolved_patches():
    model = tiny("vit", resolution=12, channels=3).model
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    pixels = torch.randn(2, 3, 12, 12)
    x = nn.functional.conv2d(pixels, model.stem.weight.view(64, 3, 4, 4), model.stem.bias, stride=4)
    x = torch.cat([model.class_token.expand(2, 1, 64), x.flatten(2).mT], 1) + model.positions.weight
    for block in model.blocks:
        layer = nn.TransformerEncoderLayer(64, 2, 256, 0, "gelu", batch_first=True, norm_first=True)
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attn.qkv.parameters()
        layer.self_attn.out_proj, layer.norm1, layer.norm2 = (
            block.attn.out,
            block.norm1,
            block.norm2,
        )
        layer.linear1, layer.linear2 = block.mlp.up, block.mlp.down
        x = layer(x)
    torch.testing.assert_close(model(pixels), model.head(model.norm(x)[:, 0]))


@pytest.mark.parametrize("stem", ["plain", "strided", "imagenet"])
def test_resnet_runs_with_each_stem_on_resized_grey_images(stem):
    workload = tiny("resnet", stem=stem, bottleneck=True, resolution=16, channels=3)
    shapes = []
    workload.model.blocks[-1].register_forward_hook(lambda m, x, out: shapes.append(out.shape))
    assert workload.predict(workload.model, batch_of(workload)).shape == (4, 10)
    side = {"plain": 8, "strided": 4, "imagenet": 2}[stem]
    assert shapes == [(4, 128, side, side)]


@pytest.mark.parametrize("name", NAMES)
def test_training_lowers_the_validation_loss(name):
    workload = tiny(name)
    model, held_out = workload.model, workload.collate(workload.val.__getitems__(range(64)))
    before = workload.loss(model, held_out).item()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for indices in torch.randint(len(workload.train), (30, 16)):
        optimizer.zero_grad()
        workload.loss(model, batch_of(workload, indices.tolist())).backward()
        optimizer.step()
    assert workload.loss(model.eval(), held_out) < before - 0.2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_gives_an_fp32_loss_and_every_gradient(name, autocast, dtype, device):
    workload = tiny(name)
    expected = workload.loss(workload.model, batch_of(workload))
    stored = torch.float32 if autocast else dtype
    model, batch = (
        workload.model.to(device, stored),
        batch_of(workload, device=device, dtype=stored),
    )
    with torch.autocast(device, dtype, enabled=autocast):
        assert workload.predict(model, batch).dtype == dtype
        loss = workload.loss(model, batch)
    loss.backward()
    torch.testing.assert_close(loss.cpu(), expected, rtol=0.02, atol=0)
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("name", NAMES)
def test_layers_are_only_ever_called(name):
    workload = tiny(name)
    model, batch = workload.model, batch_of(workload)
    expected = workload.loss(model, batch)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Embedding):
            model.set_submodule(path, nn.Sequential(module))
    assert workload.loss(model, batch) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt", {"depth": 1, "attention": "math"}),
        ("llama", {"depth": 1}),
        ("vit", {"depth": 1, "resolution": 12, "channels": 3}),
        ("resnet", {}),
        ("mlp", {"depth": 1}),
    ],
)
def test_compiles_as_one_graph(name, options):
    workload = tiny(name, **options)
    model, batch = workload.model, batch_of(workload)
    torch.compiler.reset()
    compiled = torch.compile(workload.loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(model, batch), workload.loss(model, batch))


class Kernels(TorchDispatchMode):
    """The fused attention operators that run. The math kernel is made of plain ones."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__:
            self.seen.add(next(k for k in ("flash", "efficient", "cudnn") if k in func.__name__))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize(
    ("kernel", "device"),
    [
        ("math", "cpu"),
        ("flash", "cpu"),
        *(
            pytest.param(kernel, "cuda", marks=pytest.mark.gpu)
            for kernel in ("math", "flash", "efficient", "cudnn")
        ),
    ],
)
def test_the_chosen_attention_kernel_runs(name, kernel, device):
    workload = tiny(name, attention=kernel)
    batch = batch_of(workload, device=device, dtype=torch.bfloat16)
    with Kernels() as kernels:
        workload.loss(workload.model.to(device, torch.bfloat16), batch).backward()
    assert kernels.seen == {kernel} - {"math"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [{"attention": "efficient"}, {"attention": "cudnn"}, {"attention": "flash", "dropout": 0.1}],
)
def test_a_kernel_that_cannot_run_is_refused_and_not_replaced(options):
    entry = catalog.find("workload", "gpt")
    (need,) = entry.needs_with(entry.with_defaults(options))
    assert "CUDA" in need.unmet_reason(Host(device="cpu"))
    assert need.unmet_reason(Host(device="cuda", capability=(9, 0))) is None
    workload = tiny("gpt", **options)
    with pytest.raises(InvalidError, match=f"attention: {options['attention']} has no kernel"):
        workload.loss(workload.model, batch_of(workload))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt", {"heads": 3}, r"width \(128\) must be a multiple of heads \(3\)"),
        ("llama", {"heads": 128}, "multiple of twice heads"),
        ("llama", {"kv_heads": 3}, "multiple of kv_heads"),
        ("resnet", {"stages": [1.5]}, "whole number of blocks"),
        ("resnet", {"stages": []}, "whole number of blocks"),
        ("gpt", {"size": "124"}, "Did you mean '124m'"),
        ("mlp", {"widht": 16}, "Did you mean 'width'"),
    ],
)
def test_options_that_do_not_fit_together(name, options, message):
    with pytest.raises(InputError, match=message):
        build(name, **options)
