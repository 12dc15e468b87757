"""The values of options that the commands parse themselves."""

import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fuzzing import fuzz, retyped, rounds

from optlab.analysis.units import read_amount, read_bytes, read_share
from optlab.errors import InputError
from optlab.launch.shards import Shard

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "G": 10**9, "TB": 10**12, "MiB": 2**20, "GiB": 2**30}


@given(
    st.integers(4, 4000),
    st.sampled_from(list(UNITS)),
    st.sampled_from(["", " ", "\xa0"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_a_size_is_its_number_times_its_unit(quarters, unit, gap, case):
    size = read_bytes(f"{quarters / 4}{gap}{case(unit)}", "--memory")
    assert size == round(Fraction(quarters, 4) * UNITS[unit])


@given(st.integers(0, 99))
def test_a_percentage_equals_its_share(percent):
    assert read_share(f"{percent} %", "-x") == read_share(f"0.{percent:02}", "-x") == percent / 100


@given(st.integers(1, 999), st.integers(0, 999))
def test_a_shard_is_read_if_it_lies_within_its_count(index, count):
    if index <= count:
        assert Shard.parse(f" {index} / {count}") == Shard(index, count)
    else:
        with pytest.raises(InputError, match="--shard"):
            Shard.parse(f"{index}/{count}")


@pytest.mark.parametrize(("read", "text"), [(read_bytes, "1,5GB"), (read_share, "2,5%")])
def test_a_decimal_comma_is_named(read, text):
    with pytest.raises(InputError, match="write a decimal point"):
        read(text, "-x")


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("1.5 GiB", lambda text: read_bytes(text, "--x") - 1),
        ("5 %", lambda text: read_share(text, "--x")),
        (" 0.01", lambda text: read_amount(text, "--x")),
        ("1 / 4", lambda text: (shard := Shard.parse(text)).count - shard.index),
    ],
    ids=["size", "share", "amount", "shard"],
)
@rounds(300, 50_000)
def test_a_mistyped_value_is_in_range_or_refused_by_its_option(sample, read, seeds):
    def check(text):
        assert 0 <= read(text) < math.inf

    refusals = fuzz(seeds, lambda rng: retyped(sample, rng), check)
    assert [each for each in refusals if not each.startswith("--")] == []
