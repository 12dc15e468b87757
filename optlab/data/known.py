"""The data sets that have a name."""

import importlib.util
from pathlib import Path

from optlab.data.download import Published
from optlab.errors import InputError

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
    """The reference manual that every Python holds. It differs between versions."""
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
