"""The built-in data sets: found locally or downloaded once, and checked against their hashes."""

import gzip
import hashlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from optlab.data.cache import cached_digest, unwritable
from optlab.errors import InputError
from optlab.files import cache_folder, read_text, replacing

_TIMEOUT_SECONDS = 30
_LARGEST_BYTES = 256 << 20
"""Far above any real file's size, so that an endless response cannot fill the disk."""


@dataclass(frozen=True)
class Published:
    """One file of a data set."""

    name: str
    url: str
    sha256: str
    """Of the decompressed bytes if .gz (distributions recompress), else of the text.

    """
    subfolder: str = ""
    system_folders: tuple[str, ...] = ()

    def find(self) -> Path:
        """The verified file: from OPTLAB_DATA, a system folder, the cache, or a download."""
        if given := os.environ.get("OPTLAB_DATA"):
            folder = Path(os.path.expanduser(given)).absolute()
            for path in (folder / self.subfolder / self.name, folder / self.name):
                if path.is_file():
                    if not self._matches(path):
                        raise InputError(
                            f"{path}: is not the published file: its hash differs. "
                            f"Replace it with {self.url}, or give your own data by its path."
                        )
                    return path
        kept = cache_folder() / "downloads" / self.subfolder / self.name
        for path in (*(Path(folder, self.name) for folder in self.system_folders), kept):
            if path.is_file() and self._matches(path):
                return path
        self._download(kept)
        return kept

    def _matches(self, path: Path) -> bool:
        digest = _unpacked_digest if self.name.endswith(".gz") else _text_digest
        try:
            return cached_digest(path, digest) == self.sha256
        except (InputError, OSError, EOFError, zlib.error):
            return False

    def _download(self, path: Path) -> None:
        print(f"Downloading {self.url}", file=sys.stderr)
        try:
            with replacing(path) as temporary:
                with temporary.open("wb") as file, closing(self._blocks()) as blocks:
                    file.writelines(blocks)
                if not self._matches(temporary):
                    raise self._failure("it arrived incomplete or altered: its hash differs")
        except OSError as error:
            raise unwritable(error) from None

    def _blocks(self) -> Generator[bytes, None, None]:
        """Download only, so that a full disk is not reported as a network error."""
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import urlopen

        received = 0
        try:
            with urlopen(self.url, timeout=_TIMEOUT_SECONDS) as response:
                while block := response.read(1 << 16):
                    if (received := received + len(block)) > _LARGEST_BYTES:
                        raise self._failure("the response is far larger than the published file")
                    yield block
        except HTTPError as error:
            error.close()
            raise self._failure(f"the server answered {error.code} {error.reason}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise self._failure(f"{cause}. This machine may be offline") from None

    def _failure(self, cause: str) -> InputError:
        return InputError(
            f"cannot download {self.url}: {cause}. Fetch it another way, save it as "
            f"{self.name}, and set OPTLAB_DATA to its folder."
        )


def _unpacked_digest(path: Path) -> str:
    with gzip.open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _text_digest(path: Path) -> str:
    return hashlib.sha256(read_text(path).encode()).hexdigest()


SHAKESPEARE = Published(
    "tinyshakespeare.txt",
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


def _fashion(name: str, sha256: str) -> Published:
    home = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
    debian = ("/usr/share/datasets/fashion-mnist",)
    return Published(name, f"{home}/{name}", sha256, "fashion-mnist", debian)


FASHION_MNIST = (
    _fashion(
        "train-images-idx3-ubyte.gz",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    _fashion(
        "train-labels-idx1-ubyte.gz",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    _fashion(
        "t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    _fashion(
        "t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)


def python_manual() -> str:
    """The reference manual that ships with Python. It differs between versions."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError(
            "python-manual: this Python was installed without pydoc_data. "
            "Set data to shakespeare, or to a text file."
        ) from None
    return "\n".join(topics[name] for name in sorted(topics))


def digits_file() -> Path:
    """The table of digits that scikit-learn ships. Importing the library would cost a second."""
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise InputError("digits: needs scikit-learn. Run: pip install scikit-learn")
    return Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
