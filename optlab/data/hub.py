"""Hugging Face models and tokenizers, by name or folder. Finding one downloads no weights."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from optlab.data.cache import cached_digest, key_of
from optlab.errors import InputError
from optlab.files import path_from

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "*.py",
)
_RARE_VOCABULARIES = (
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "normalizer.json", "*.tokenizer"),
    *("*_vocab.json", "vocab-*.json", "word_pronunciation.json", "word_shape.json"),
)
_PROCESSING = ("chat_template.jinja", "chat_template.json", "preprocessor_config.json")
"""These are part of a trial's identity only where chats or images are read."""
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Snapshot:
    name: str
    """A name on the hub, or an absolute path."""
    folder: Path
    """Holds the configuration and the tokenizer's files."""
    commit: str | None = None
    """None for a folder of the user's."""

    @property
    def digest(self) -> str:
        """A hash of the config and tokenizer files, without the weights."""
        return self.commit or self._digest(_SMALL_FILES)

    @property
    def files_digest(self) -> str:
        """The same with rarer vocabularies, the chat template and the image processor."""
        return self.commit or self._digest((*_SMALL_FILES, *_RARE_VOCABULARIES, *_PROCESSING))

    @property
    def has_rare_vocabulary(self) -> bool:
        return bool(self.files(_RARE_VOCABULARIES))

    def model_digest(self, pretrained: bool) -> str:
        return key_of([self.digest, pretrained and self.weights_digest])

    @property
    def weights_digest(self) -> str:
        if self.commit:
            return self.commit
        if not self.has_weights:
            raise InputError(
                f"{self.name}: holds no weights (*.safetensors or pytorch_model.bin), or only some "
                "shards, or Git LFS pointers. Download them, or set pretrained to false to start "
                "from its config.json."
            )
        return self._digest(_WEIGHTS)

    @property
    def has_weights(self) -> bool:
        """Whether a file of weights is here, with all its fellow shards."""
        names = [path.name for path in self.files(_WEIGHTS) if not _is_lfs_pointer(path)]
        shards = [_SHARD.fullmatch(name) for name in names]
        counts = Counter(shard.groups() for shard in shards if shard)
        return None in shards or any(count >= int(total) for (_, total, _), count in counts.items())

    def files(self, patterns: tuple[str, ...]) -> list[Path]:
        paths = sorted(path for path in self.folder.iterdir() if path.is_file())
        return [path for path in paths if any(fnmatch(path.name, p) for p in patterns)]

    def _digest(self, patterns: tuple[str, ...]) -> str:
        return key_of({path.name: cached_digest(path) for path in self.files(patterns)})


def model(
    name: str, revision: str | None = None, *, folder: Path = Path(), refresh: bool = False
) -> Snapshot:
    """Find a model. The hub is contacted only with `refresh` or on a cache miss."""
    found = _find(name, revision, folder, refresh)
    if not found.files(("config.json",)):
        raise InputError(f"{found.name}: has no config.json, so it is not a Hugging Face model")
    return found


def lacks_weights_offline(name: str, revision: str | None) -> bool:
    """Whether a model of the hub has weights that are neither cached nor can be downloaded."""
    if Path(name).is_absolute() or not find_spec("huggingface_hub"):
        return False
    from huggingface_hub import constants

    try:
        return constants.HF_HUB_OFFLINE and not model(name, revision).has_weights
    except InputError:
        return True


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False


def tokenizer(name: str, *, folder: Path = Path(), refresh: bool = False) -> Snapshot:
    return with_tokenizer(_find(name, None, folder, refresh))


def with_tokenizer(found: Snapshot) -> Snapshot:
    # Without these files, transformers silently builds a tokenizer with no vocabulary.
    if not found.files((*_VOCABULARIES, *_RARE_VOCABULARIES, "tokenizer_config.json")):
        raise InputError(
            f"{found.name}: holds no tokenizer. Set tokenizer to char, byte, or the name or "
            "folder of one."
        )
    return found


def _find(name: str, revision: str | None, folder: Path, refresh: bool) -> Snapshot:
    path = path_from(folder, name)
    if path.is_dir():
        return Snapshot(str(path), path)
    if path.exists() or name.startswith((".", "~")) or Path(name).is_absolute():
        raise InputError(f"{path}: is not a folder. Name a folder that save_pretrained wrote.")
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(*, cached: bool) -> Snapshot:
        with disable_progress_bars():
            found = snapshot_download(
                name,
                revision=revision,
                allow_patterns=[*_SMALL_FILES, *_RARE_VOCABULARIES, *_PROCESSING],
                ignore_patterns="*/*",
                local_files_only=cached,
            )
        return Snapshot(name, Path(found), Path(found).name)

    if not refresh:
        with suppress(OSError, ValueError):
            return fetch(cached=True)
    try:
        return fetch(cached=False)
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        # A cache that transformers filled holds only the files that it needed, which will do.
        if partial := getattr(error, "snapshot_path", None):
            return Snapshot(name, Path(partial), Path(partial).name)
        if constants.HF_HUB_OFFLINE:
            cause = "offline mode is on, and the Hugging Face cache lacks it. Unset HF_HUB_OFFLINE"
        else:
            cause = f"the Hugging Face hub request failed: {first_line(error)}. Check the name"
        raise InputError(f"'{name}': {path} is not a folder; {cause}, or name a folder.") from None


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
