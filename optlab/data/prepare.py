"""Tokenizing the `hf` workload's data while its suite loads, so that a fault stops it at once.

A tokenizer imports torch, which the parent process must not, so this runs in a process of its own.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from optlab.catalog.option import Options
from optlab.data import corpus, examples, hub, tokenizers
from optlab.data.cache import Facts, prepared
from optlab.data.task import Inputs, inputs_of
from optlab.errors import InputError

_REFUSED = 3


def tokenizer_of(options: Options, model: hub.Snapshot) -> str | hub.Snapshot:
    name = options.get("tokenizer")
    if name is None:
        return model
    return name if name in tokenizers.BUILT_IN else hub.tokenizer(name)


def corpus_of(inputs: Inputs, tokenizer: str | hub.Snapshot) -> corpus.Corpus:
    given, _ = corpus.split_options(inputs.options)
    given.update(zip(("data", "val_data"), inputs.sources, strict=False))
    given.update(tokenizer=tokenizer, pairs=inputs.form == "pairs")
    return corpus.load(**given)


def prepare_once(options: Options, digests: dict[str, str]) -> None:
    def run(_: Path) -> Facts:
        if "transformers" in sys.modules:
            _prepare(options)
            return {}
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, input=json.dumps(options).encode(), stdout=subprocess.PIPE)
        if done.returncode == _REFUSED:
            raise InputError(json.loads(done.stdout.splitlines()[-1]))
        if done.returncode:
            raise InputError(f"{options['data']}: tokenizing ended with status {done.returncode}")
        return {}

    prepared(["tokenized", {**options, **digests}], run)


def _prepare(options: Options) -> Any:
    inputs = inputs_of(options)
    tokenizer = tokenizer_of(options, hub.model(options["model"], options.get("revision")))
    return corpus_of(inputs, tokenizer) if inputs.is_corpus else examples.load(inputs, tokenizer)


if __name__ == "__main__":
    try:
        _prepare(json.load(sys.stdin))
    except InputError as error:
        print(f"\n{json.dumps(str(error))}")
        sys.exit(_REFUSED)
    except KeyboardInterrupt:
        sys.exit(130)
