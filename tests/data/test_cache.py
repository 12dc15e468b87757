import hashlib
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from optlab.data import cache as data_cache
from optlab.data.cache import cached_digest, prepared
from optlab.errors import InputError
from optlab.files import file_digest


class Writer:
    calls = 0

    def __call__(self, path):
        self.calls += 1
        time.sleep(0.02)
        path.write_bytes(b"tokens")
        return {"vocab": 3}


def test_prepares_once_for_callers_at_the_same_time():
    write = Writer()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: prepared("key", write), range(4)))
    assert write.calls == 1
    assert [(path.read_bytes(), facts) for path, facts in results] == [
        (b"tokens", {"vocab": 3})
    ] * 4


@pytest.mark.parametrize("suffix", [".bin", ".json"])
def test_a_damaged_entry_is_made_again(suffix):
    path, _ = prepared("key", Writer())
    path.with_suffix(suffix).write_bytes(b"{")
    assert prepared("key", Writer()) == (path, {"vocab": 3})
    assert path.read_bytes() == b"tokens"


def test_an_interrupted_entry_leaves_nothing(cache):
    def write(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepared("key", write)
    assert {file.suffix for file in (cache / "prepared").iterdir()} <= {".lock"}


def test_an_unwritable_cache_names_the_remedy(cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(InputError, match="OPTLAB_CACHE"):
        prepared("key", Writer())


def test_a_large_file_is_hashed_again_only_when_it_changes(tmp_path):
    path, reads = tmp_path / "large", []

    def digest(path):
        reads.append(path)
        return file_digest(path)

    for age, content in enumerate([b"a" * (1 << 21), b"b" * (1 << 21)]):
        path.write_bytes(content)
        os.utime(path, (age, age))
        for _ in range(2):
            assert cached_digest(path, digest) == hashlib.sha256(content).hexdigest()
    assert len(reads) == 2


def test_a_large_array_is_mapped_and_pickles_as_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(data_cache, "MAP_FROM_BYTES", 10_000)
    np.arange(10_000, dtype="<u2").tofile(tmp_path / "ids")
    large, small = data_cache.FileArray(tmp_path / "ids", "<u2", (10_000,)).split(9_000)
    assert isinstance(large.array, np.memmap)
    assert not isinstance(small.array, np.memmap)
    assert small.array.tolist() == list(range(9_000, 10_000))
    assert len(pickle.dumps(large)) < 1_000
    assert pickle.loads(pickle.dumps(large)).array.tolist() == list(range(9_000))
