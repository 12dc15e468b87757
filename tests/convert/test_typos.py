import pytest

from optlab.errors import InputError


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("fairseq-train --optimizer adam \\\n --lr 0,001", r":2: lr: '0,001' has a comma"),
        ("fairseq-train --optimizer adam \\\n --lr 2,5e-4", r":2: lr: '2,5e-4' has a comma"),
        ("fairseq-train --adam-betas '(0,9, 0,98)'", r":1: adam_betas: '0,9' has a comma"),
        ({"optim": "galore_adamw", "optim_args": "scale=0,25"}, r":3: .*'0,25' has a comma"),
        ({"optim": "galore_adamw", "optim_args": "rank=4,rank=8"}, r":3: .*rank is set twice"),
        ({"optim": "sgd", "learning_rate": -1e-3}, r":3: learning_rate: must be above 0"),
        (f"A={'x' * 9000}\ntrain --a {'$A ' * 200}", r":2: .*limit of 1,000,000 characters"),
        (f"A='{'x ' * 4000}'\ntrain --a {'$A ' * 5}", r":2: .*limit of 5,000 keys and values"),
    ],
    ids=range(8),
)
def test_a_typo_is_named_with_its_line(convert, config, message):
    with pytest.raises(InputError, match=message):
        convert(config)


def test_a_repeated_option_takes_its_last_value_and_says_so(convert):
    done = convert("train --learning_rate 1e-3 \\\n --learning_rate 2e-3")
    assert done.axes["optimizer"]["lr"] == 2e-3
    assert "learning_rate is set on line 1 and again on line 2" in done.notes


def test_a_no_break_space_hides_no_option(convert):
    done = convert({"optim": "galore_adamw", "optim_args": "rank=16,\xa0update_proj_gap=3"})
    assert done.axes["optimizer"]["update_proj_gap"] == 3


@pytest.mark.parametrize("dtype", ["BF16", "torch.bfloat16"])
def test_a_dtype_is_known_by_any_of_its_names(convert, dtype):
    assert convert({"torch_dtype": dtype}, "hf").axes["precision"]["name"] == "bf16-true"
    assert convert({"trainer": {"weight_dtype": dtype}}).axes["precision"]["name"] == "bf16-true"
