import errno
import gzip
import hashlib
import io
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from optlab.data import known
from optlab.data.known import Published
from optlab.errors import InputError

TEXT = b"To be, or not to be:\nthat is the question.\n" * 20
SHA256 = hashlib.sha256(TEXT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        bodies = {"/good": TEXT, "/portal": b"<html>Log in</html>", "/cut": TEXT[:100]}
        if self.path not in bodies:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(TEXT if self.path == "/cut" else bodies[self.path]))
        self.end_headers()
        self.wfile.write(bodies[self.path])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPTLAB_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()


def published(server, path="good"):
    return Published("play.txt", f"http://127.0.0.1:{server.server_port}/{path}", SHA256)


def test_downloads_once(server):
    assert published(server).find().read_bytes() == TEXT
    assert published(server).find().read_bytes() == TEXT
    assert server.requests == ["/good"]


def test_a_damaged_download_is_fetched_again(server):
    published(server).find().write_bytes(TEXT[:-5])
    assert published(server).find().read_bytes() == TEXT


@pytest.mark.parametrize(
    ("path", "cause"), [("portal", "hash differs"), ("cut", "incomplete"), ("gone", "404")]
)
def test_a_bad_download_leaves_nothing(server, cache, path, cause):
    with pytest.raises(InputError, match=f"{cause}.*OPTLAB_DATA"):
        published(server, path).find()
    assert not [file for file in cache.rglob("*") if file.is_file()]


def test_an_answer_without_end_is_cut_off(server, cache, monkeypatch):
    monkeypatch.setattr(known, "_LARGEST_BYTES", 100)
    with pytest.raises(InputError, match="far larger"):
        published(server).find()
    assert not [file for file in cache.rglob("*") if file.is_file()]


def test_a_full_disk_is_not_taken_for_being_offline(server, monkeypatch):
    class Full(io.RawIOBase):
        def write(self, block):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda *_: Full())
        with pytest.raises(InputError, match="the cache cannot be written: No space left"):
            published(server).find()


def test_being_offline_gives_the_remedy(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        file = replace(published(server), url=f"http://127.0.0.1:{deaf.getsockname()[1]}/good")
        with pytest.raises(InputError, match=r"offline.*play\.txt.*OPTLAB_DATA"):
            file.find()


def test_the_data_folder_comes_first_and_is_checked(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPTLAB_DATA", str(tmp_path))
    (tmp_path / "play.txt").write_bytes(TEXT.replace(b"\n", b"\r\n"))
    assert published(server).find() == tmp_path / "play.txt"
    (tmp_path / "play.txt").write_bytes(b"another play")
    with pytest.raises(InputError, match=r"play\.txt: is not the published file"):
        published(server).find()
    assert server.requests == []


@pytest.mark.parametrize("level", [1, 9])
def test_a_system_copy_counts_however_it_was_compressed(server, tmp_path, level):
    (tmp_path / "play.gz").write_bytes(gzip.compress(TEXT, level))
    file = replace(published(server), name="play.gz", system_folders=(str(tmp_path),))
    assert file.find() == tmp_path / "play.gz"
