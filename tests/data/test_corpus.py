import gzip
import json

import numpy as np
import pytest

from optlab.data import corpus, documents, tokenizers
from optlab.errors import InputError

TEXT = "Größe — naïve 🙂\nsecond line\u2028same line\n" * 20
IDS = np.arange(1000) * 37 % 501


def whole(text):
    return [*text.train.tokens.array.tolist(), *text.val.tokens.array.tolist()]


def write_lines(path, records):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return str(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_every_variant_of_a_text_gives_the_same_tokens(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(documents, "_PIECE_CHARACTERS", 50)
    path = tmp_path / "a.txt"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    alphabet = sorted(set(TEXT))
    text = corpus.load(str(path))
    assert whole(text) == [alphabet.index(character) for character in TEXT]
    assert text.vocab == len(alphabet)
    assert bytes(whole(corpus.load(str(path), tokenizer="byte"))) == TEXT.encode()


def test_shakespeare_has_nanogpts_published_split(shakespeare):
    text = corpus.load("shakespeare")
    assert (len(text.train.tokens), len(text.val.tokens), text.vocab) == (1_003_854, 111_540, 65)


def test_val_data_is_whole_and_shares_the_alphabet(tmp_path):
    (tmp_path / "a.txt").write_text("acca")
    (tmp_path / "b.txt").write_text("bcd")
    text = corpus.load(str(tmp_path / "a.txt"), str(tmp_path / "b.txt"))
    assert text.train.tokens.array.tolist() == [0, 2, 2, 0]
    assert text.val.tokens.array.tolist() == [1, 2, 3]


def test_text_is_tokenized_once_and_again_after_an_edit(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("abcabcabca")
    first = whole(corpus.load(str(path)))
    with monkeypatch.context() as patch:
        patch.delattr(tokenizers, "Characters")
        assert whole(corpus.load(str(path))) == first
    path.write_text("abcabcabcb")
    assert whole(corpus.load(str(path))) == [*first[:-1], 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_join_their_text_fields(tmp_path, encoding):
    path = tmp_path / "a.JSONL"
    path.write_bytes('{"body": "o\u2028é", "n": 1}\r\n\r\n{"body": "two"}'.encode(encoding))
    text = corpus.load(str(path), tokenizer="byte", field="body")
    assert bytes(whole(text)).decode() == "o\u2028é\ntwo\n"


def test_pairs_are_split_between_records(tmp_path):
    records = [{"q": "q" * n, "a": str(n)} for n in range(1, 11)]
    data = write_lines(tmp_path / "a.jsonl", records)
    text = corpus.load(data, tokenizer="byte", prompt_field="q", completion_field="a")
    assert text.train.lengths.array.tolist() == [[n, 2] for n in range(1, 10)]
    assert bytes(text.val.tokens.array) == b"qqqqqqqqqq10\n"


def llm_c_shard(path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(IDS)
    path.write_bytes(header.tobytes() + IDS.astype("<u2").tobytes())


def hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("group/ids", data=IDS.reshape(10, 100), compression="gzip")
        file["other"] = [1.5]


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("a.bin", lambda path: IDS.astype("<u2").tofile(path), {}),
        ("a.bin", lambda path: IDS.astype("<u4").tofile(path), {"token_dtype": "uint32"}),
        ("a.bin", llm_c_shard, {}),
        ("a.npy", lambda path: np.save(path, IDS), {}),
        ("a.npy", lambda path: np.save(path, IDS.astype(">i4").reshape(10, 100)), {}),
        ("a.h5", hdf5, {"field": "group/ids"}),
    ],
)
def test_token_files(tmp_path, name, write, options):
    write(tmp_path / name)
    text = corpus.load(str(tmp_path / name), **options)
    assert (whole(text), text.vocab, len(text.val.tokens)) == (IDS.tolist(), 501, 100)


GOOD = b'{"text": "fine"}\n'
PAIR = b'{"prompt": "a", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", r"a\.txt: is empty"),
        ("a.txt", b"short" * 20, r"a\.txt: its last 10% has 10 tokens, and one sample needs 33"),
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9\n", r"a\.txt:3: is not UTF-8"),
        ("a.txt", b"one\nPK\x03\x00\x00", r"a\.txt:2: is not UTF-8"),
        ("a.txt", "text".encode("utf-16")[:-1], r"a\.txt:1: is not UTF-8, UTF-16"),
        ("a.txt", b"line\n" * 9000 + b"\xe9\n", r"a\.txt:9001: is not UTF-8"),
        ("a.jsonl", b"\n\n", r"a\.jsonl: is empty"),
        ("a.jsonl", GOOD + b'\n{"text": "cut', r"a\.jsonl:3: is not JSON"),
        ("a.jsonl", GOOD + b"[1]", r"a\.jsonl:2: must be an object"),
        ("a.jsonl", GOOD + b'{"text": null}', r"a\.jsonl:2: 'text' must be text, not null"),
        ("a.jsonl", GOOD + b'{"txt": "a"}', r"a\.jsonl:2: has no 'text', only \['txt'\]"),
        ("a.jsonl", GOOD + rb'{"text": "\ud83d"}', r"a\.jsonl:2: 'text': surrogates not allowed"),
        ("a.jsonl", b'{"body": "a"}', r"a\.jsonl:1: has neither.*\['body'\]. Set field"),
        ("a.jsonl", PAIR, r"a\.jsonl: its first 90% holds no pair"),
        ("a.jsonl", PAIR + PAIR.replace(b'"a"', b'""'), r"a\.jsonl:2: 'prompt' is empty"),
        ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}', r"a\.jsonl:2: 'text' is set twice"),
        ("a.jsonl", GOOD + b'{"text": "a"},', r"a\.jsonl:2: is not JSON \(Extra data"),
        ("a.json", b"[\n" + GOOD + GOOD + b"]", r"a\.json:3: is not JSON \(Expecting ','"),
        ("a.txt.gz", gzip.compress(b"text"), r"a\.txt\.gz:1: .* is compressed"),
        ("a.bin", b"", r"a\.bin: is empty"),
        ("a.bin", b"odd", r"a\.bin: its 3 bytes are not a whole number of uint16"),
        ("a.bin", IDS.astype("<u4").tobytes(), r"a\.bin: read as uint16.*Set token_dtype"),
        ("a.npy", b"text", r"a\.npy: is not a readable \.npy"),
        ("a.npy", b"", r"a\.npy: is not a readable \.npy"),
        ("a.npy", np.zeros(0, int), r"a\.npy: is empty"),
        ("a.npy", np.array([1.5]), r"a\.npy: holds float64"),
        ("a.npy", np.array([{}]), r"a\.npy: is not a readable \.npy"),
        ("a.npy", np.array([1, -100]), r"a\.npy: token 1 is -100"),
        ("a.npy", np.ones((3, 2), int).T, r"a\.npy: is in Fortran order"),
        ("a.npz", b"any", r"a\.npz: an \.npz file holds images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_while_the_suite_loads(locate, tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        np.save(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        locate(data=name)


def test_bad_hdf5_is_refused(locate, tmp_path):
    hdf5(tmp_path / "a.h5")
    with pytest.raises(InputError, match=r"has no dataset 'group/id'.*'group/ids'"):
        locate(data="a.h5", field="group/id")
    (tmp_path / "b.h5").write_text("text")
    with pytest.raises(InputError, match=r"b\.h5: is not a readable HDF5 file"):
        locate(data="b.h5")


def test_data_and_val_data_must_be_of_one_form(locate, tmp_path):
    np.save(tmp_path / "a.npy", IDS)
    with pytest.raises(InputError, match=r"python-manual holds text, but .*a\.npy holds token ids"):
        locate(val_data="a.npy")
