import csv
import io
import json
import sys
import tracemalloc
from collections import deque
from dataclasses import replace

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.fuzzing import corrupted, fuzz, rounds

from optlab.data import tables
from optlab.data.source import find
from optlab.errors import InputError

RECORDS = [
    {"text": 'a, "quoted"; é\nsecond line', "label": "x"},
    {"text": "] tab\tand {brace}", "label": "y"},
]


def source_of(path):
    found = find(str(path), {})
    return replace(found, format="csv") if path.suffix in (".csv", ".tsv") else found


def read(path, content, keys=()):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(tables.rows(source_of(path), keys))


def as_csv(delimiter=",", header=("text", "label"), **options):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(each.values() for each in RECORDS)])
    return file.getvalue()


def as_parquet():
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(RECORDS).rename_columns(["Text", "label"]), file)
    return file.getvalue()


TEXTS = {
    "comma.csv": as_csv(),
    "semicolon.csv": as_csv(";"),
    "tab.tsv": as_csv("\t"),
    "declared.csv": "sep=;\n" + as_csv(";"),
    "capitals.csv": as_csv(header=("TEXT ", "Label"), quoting=csv.QUOTE_ALL),
    "empty rows.csv": "\n,\n" + as_csv().replace("x\n", "x\n\n,\n") + "\n \n",
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": "\n " + json.dumps(RECORDS, indent=2) + "\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_variants_of_a_table_give_the_same_records(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", 7)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for newline in ("\n", "\r\n", "\r"):
            found = read(tmp_path / name, TEXTS[name].replace("\n", newline).encode(encoding))
            assert [record for _, record in found] == RECORDS


def test_records_come_with_their_lines(tmp_path):
    assert [line for line, _ in read(tmp_path / "a.csv", as_csv())] == [2, 4]
    assert [line for line, _ in read(tmp_path / "a.json", TEXTS["indented.json"])] == [3, 7]
    assert read(tmp_path / "a.parquet", as_parquet()) == list(enumerate(RECORDS, 1))


def test_a_chat_that_pandas_wrote_is_a_list(tmp_path):
    turns = [{"role": "user", "content": "it's"}]
    assert read(tmp_path / "a.csv", f'a,b\n"{turns}",[1]\n'.replace('"it\'s"', '""it\'s""')) == [
        (2, {"a": turns, "b": "[1]"})
    ]


def test_a_named_column_is_found_in_any_case(tmp_path):
    assert read(tmp_path / "a.csv", "BODY\nhello\n", ["Body"]) == [(2, {"Body": "hello"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,x\nb, c,y\n", r"a\.csv:3: has 3 cells.*line 1 has 2"),
        ("a.csv", 'text,label\n"a\nb",x\nc\n', r"a\.csv:4: has 1 cells"),
        ("a.csv", 'text,label\na,x\n"open,y\nb,x\n', r"a\.csv:3: is not CSV"),
        ("a.csv", "text,text\na,b\n", r"a\.csv:1: the header has 'text' twice"),
        ("a.csv", b"text,label\ncaf\xe9,x\n", r"a\.csv:2: is not UTF-8"),
        ("a.json", '[{"a": 1},\n{"a":\n}]', r"a\.json:3: is not JSON"),
        ("a.json", '[{"a": 1},\n2]', r"a\.json:2: must be an object"),
        ("a.json", '[{"a": 1}\n', r"a\.json:2: is not JSON"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', r"a\.json:2: is not JSON \(Extra data"),
        ("a.parquet", "text", r"a\.parquet: is not a readable Parquet file"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["comma.csv", "indented.json", "a.parquet"])
@rounds(60, 1000)
def test_a_damaged_table_is_read_or_refused_by_its_name(tmp_path, name, seeds):
    raw = TEXTS[name].encode() if name in TEXTS else as_parquet()
    refusals = fuzz(
        seeds,
        lambda rng: corrupted(raw, rng) if rng.random() < 0.9 else raw,
        lambda raw: read(tmp_path / name, raw),
    )
    assert [each for each in refusals if name not in each] == []


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_large_file_is_read_in_little_memory_with_a_progress_bar(tmp_path, monkeypatch, name):
    lines = [json.dumps({"text": "x" * 10_000})] * 2000
    path = tmp_path / name
    path.write_text(f"[{','.join(lines)}]" if name == "a.json" else "\n".join(lines))
    source, terminal = source_of(path), io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    tables.first_row(source)  # which imports what the bar needs
    tracemalloc.start()
    [(count, _)] = deque(enumerate(tables.rows(source), 1), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 10
    assert f"Preparing {name}" in terminal.getvalue()
