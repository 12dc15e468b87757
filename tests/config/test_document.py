import ast
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optlab.config.document import parse_document, read_document
from optlab.errors import InputError

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=10,
)


@given(st.dictionaries(st.text(max_size=8), JSON, max_size=3), st.sampled_from([None, 2, "\t"]))
def test_json_reads_as_the_json_module_reads_it(value, indent):
    assert parse_document(json.dumps(value, indent=indent), "s").value == value


@given(st.text(alphabet="ab1 -:[]{},&*<!|>'\"#?%\n\t.e_\\", max_size=40))
def test_any_text_is_read_or_refused_with_its_source(text):
    try:
        outcome = parse_document(text, "s.yaml").source
    except InputError as error:
        outcome = str(error)
    assert outcome.startswith("s.yaml")


def test_numbers_without_a_dot_are_numbers():
    text = "[1e-3, 5e8, 5.0e8, 10_000, 010, off, 2024-01-01]"
    assert parse_document(text, "s").value == [1e-3, 5e8, 5e8, 10000, 10, "off", "2024-01-01"]


def test_merge_keys_yield_to_own_keys_and_to_earlier_merges():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}"
    assert parse_document(text, "s").value["c"] == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize(
    "items", ["0,1", "0,1,2", "1e-3,1e-2", "0,0.1", "0,1,2,\n  3,4", "'0','1'"]
)
def test_commas_without_spaces_still_part_a_list(items):
    assert parse_document(f"a: [{items}]", "s").value == {"a": ast.literal_eval(f"[{items}]")}


@pytest.mark.filterwarnings("error")
def test_brackets_in_text_and_an_anchor_that_is_used_again_are_no_faults():
    text = f"a: &x '{'[' * 200}'\nb: &x 2\nc: *x"
    assert parse_document(text, "s").value == {"a": "[" * 200, "b": 2, "c": 2}


def laughs(merge):
    lines = ["a0: &a0 {x: 1}"]
    for level in range(12):
        aliases = "[" + ", ".join([f"*a{level}"] * 9) + "]"
        lines.append(f"a{level + 1}: &a{level + 1} " + (f"{{<<: {aliases}}}" if merge else aliases))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "s:3: a: is set twice, first on line 1"),
        ("a:\n\tb: 1", r"s:2: .*character .\\t."),
        ("a: [1, 2\nb: 3", "s:2: .*it starts on line 1"),
        ("a: !!python/object/apply:os.getcwd []", "s:1: the tag .* is not supported"),
        ("a: 1\nb: \x07", "s:2: has a control character"),
        ("a: 1\nb:\xa02\nc: 3", "s:[23]: .*expected ':'"),
        ("a:\n\xa0\xa0b: 1", "s:2: has a no-break or invisible space"),
        ("```yaml\na: 1\n```", "s:1: .*character '`'"),
        ('{\n  // why\n  "a": 1\n}', "s:3: .*flow mapping"),
        ('a: 1\nb: "C:\\Users\\me"', "s:2: .*escape sequence"),
        ('// why\n{\n  "a": 1\n}', "s:3: mapping values"),
        ("a:1\nb: 2", "s:2: mapping values"),
        ("a: {b:1}", "s:1: 'b:1' needs a space after the colon"),
        ("a: {betas: (0.9, 0.99)}", "s:1: has a list in round brackets"),
        ("a: 1\nb: {lr: 1,5e-3}", "s:2: '1,5e-3' has a comma"),
        ("a: 1\nb: [0,9, 0,99]", "s:2: '0,9' has a comma"),
        ("a: [0.1,\n  0,5]", "s:2: '0,5' has a comma"),
        ("a: [0,05]", "s:1: '0,05' has a comma"),
        ("a: [1,5e-3]", "s:1: '1,5e-3' has a comma"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 50}]", "limit of 1,000,000 characters"),
        ("a: &a [*a]", "nested deeper"),
        ("[" * 50_000, "nested deeper"),
        ("- " * 3000 + "x", "nested deeper"),
        (laughs(merge=False), "more than the limit"),
        (laughs(merge=True), "more than the limit"),
    ],
    ids=range(25),
)
def test_faults_name_their_line_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_document(text, "s")


def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "big.yaml").write_text("# padding\n" * 20_000)
    with pytest.raises(InputError, match=r"big\.yaml: is larger than the limit"):
        read_document(tmp_path / "big.yaml")
