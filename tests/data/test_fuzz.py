import io
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.fuzzing import corrupted, fuzz, retyped, rounds

from optlab.data import corpus, images

IDS = np.arange(400, dtype="<u2") % 50
PICTURES = {"x": np.arange(320, dtype="u1").reshape(20, 4, 4), "y": np.arange(20) % 2}
LINES = "".join(
    json.dumps({"prompt": f"é{i}", "completion": "two\nlines"}) + "\n" for i in range(4)
)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def save_hdf5(file, **arrays):
    with pytest.importorskip("h5py").File(file, "w") as opened:
        for name, array in arrays.items():
            opened.create_dataset(name, data=array, compression="gzip")


SAMPLES = {
    "text.txt": lambda: ("Café 模型\r\n" * 20).encode(),
    "wide.txt": lambda: ("Café 🙂\r\n" * 20).encode("utf-16"),
    "pairs.jsonl": LINES.encode,
    "ids.bin": IDS.tobytes,
    "ids.npy": lambda: saved(np.save, IDS),
    "ids.h5": lambda: saved(save_hdf5, tokens=IDS),
    "images.npz": lambda: saved(np.savez, **PICTURES),
    "images-packed.npz": lambda: saved(np.savez_compressed, **PICTURES),
    "images.h5": lambda: saved(save_hdf5, **PICTURES),
}


def read(path, raw):
    path.write_bytes(raw)
    if path.name.startswith("images"):
        found = images.load(str(path))
        assert found.train.labels.array.max() < found.classes
        assert np.isfinite([found.mean, found.std]).all()
    else:
        found = corpus.load(str(path))
        assert found.train.tokens.array.max(initial=0) < found.vocab


@pytest.mark.parametrize("name", SAMPLES)
@rounds(30, 400)
def test_a_damaged_file_is_read_or_refused_by_its_name(tmp_path, name, seeds):
    raw = SAMPLES[name]()
    refusals = fuzz(
        seeds,
        lambda rng: corrupted(raw, rng) if rng.random() < 0.9 else raw,
        lambda raw: read(tmp_path / name, raw),
    )
    assert [each for each in refusals if name not in each] == []


@rounds(30, 1000)
def test_mistyped_json_lines_are_read_or_refused_by_their_line(tmp_path, seeds):
    path = tmp_path / "a.jsonl"
    refusals = fuzz(seeds, lambda rng: retyped(LINES, rng).encode(), lambda raw: read(path, raw))
    assert [each for each in refusals if not each.partition("a.jsonl:")[2][0].isdigit()] == []


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")), max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_text_gives_its_own_bytes_however_it_was_saved(tmp_path, lines, encoding, end):
    path = tmp_path / "mon été.txt"
    path.write_bytes(end.join(["Title", *lines]).encode(encoding))
    tokens = corpus.load(str(path), str(path), tokenizer="byte").train.tokens.array
    assert tokens.tobytes() == "\n".join(["Title", *lines]).encode()
