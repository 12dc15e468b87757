"""Converting a file: detecting which tool it is for, and writing the suite."""

import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from optlab.catalog.option import canonical
from optlab.config.document import parse_document
from optlab.config.limits import MAX_BYTES
from optlab.convert import deepspeed, fairseq, trainer, valle
from optlab.convert.command_line import looks_like_arguments, parse_arguments
from optlab.convert.config import Config, LeftOut
from optlab.convert.detect import detect
from optlab.convert.draft import Draft
from optlab.convert.tools import TOOLS
from optlab.errors import InputError, suggest
from optlab.files import read_text

KINDS: dict[str, tuple[str, Callable[[Config, Draft], None]]] = {
    "deepspeed": ("DeepSpeed", deepspeed.convert),
    "hf": ("Hugging Face's Trainer", trainer.convert),
    **{x.kind: (x.title, partial(trainer.convert, tool=x)) for x in TOOLS if x.kind != "hf"},
    "fairseq": ("fairseq", fairseq.convert),
    "vall-e": ("a VALL-E-style trainer", valle.convert),
}
_ALIASES = {"huggingface": "hf", "transformers": "hf", "trainer": "hf", "msswift": "swift"}


@dataclass(frozen=True)
class Conversion:
    source: str
    kind: str
    suite: dict[str, Any]
    notes: list[str]
    """What was chosen for the user, and why."""
    left_out: list[LeftOut]
    differences: list[str] = field(default_factory=list)
    """Those of the notes that tell of a difference in the training."""

    @property
    def warnings(self) -> list[str]:
        """Every way in which the suite trains otherwise than the config, as far as is known."""
        return self.differences + [_line(each) for each in self.left_out if each.changes_training]

    def remarks(self) -> list[str]:
        """Notes that are safe to print and to write as comments. They quote no dropped value."""
        lines = [f"Converted from {self.source}, as a config for {KINDS[self.kind][0]}."]
        lost = [_line(each) for each in self.left_out if each.changes_training]
        harmless = [_line(each) for each in self.left_out if not each.changes_training]
        for heading, items in {
            "Warnings: differences that can change the training.": self.differences,
            "Warnings. Not carried over: keys that can change the training.": lost,
            "Notes:": [note for note in self.notes if note not in self.differences],
            "Not carried over: keys that do not change the training.": harmless,
        }.items():
            lines += [heading, *(f"- {item}" for item in items)] if items else []
        lines += [] if self.left_out else ["Every key was carried over."]
        return ["".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines]

    def text(self) -> str:
        """The text of the suite file."""
        comments = [
            textwrap.fill(
                line,
                100,
                initial_indent="# ",
                subsequent_indent="#   ",
                break_on_hyphens=False,
                break_long_words=False,
            )
            for line in self.remarks()
        ]
        yaml, body = YAML(typ="safe", pure=True), io.StringIO()
        yaml.default_flow_style, yaml.width = None, 4096
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.representer.ignore_aliases = lambda value: True
        yaml.indent(mapping=2, sequence=4, offset=2)
        yaml.dump(self.suite, body)
        return "\n".join([*comments, "", body.getvalue()])


def _line(each: LeftOut) -> str:
    return f"{each.key} ({each.place}): {each.why}."


def convert_file(path: Path, kind: str | None = None) -> Conversion:
    """`kind` is a key of KINDS, and by default is detected from the file's keys."""
    text, draft = read_text(path, MAX_BYTES), Draft(path.absolute().parent)
    if path.suffix.lower() == ".toml":
        raise InputError(
            f"{path}: is TOML, as for torchtitan or kohya, which optlab cannot convert. "
            "Write a suite by hand."
        )
    command = None
    if path.suffix.lower() not in (".json", ".yaml", ".yml") and looks_like_arguments(text):
        command = parse_arguments(text, str(path))
        draft.programs = [Path(word).name for word in command.words]
        draft.notes += command.repeats
        for line in command.other_lines:
            draft.warn(f"The command on line {line} is not read.")
        for line in command.open_lines:
            draft.warn(
                f"A variable on line {line} may add options, which are known only when it runs."
            )
    whole = Config(command.document if command else parse_document(text, str(path)))
    if not whole.names():
        raise InputError(f"{path}: holds no settings: no mapping, and no command with options")
    config = _arguments_section(whole)
    kind = _known(kind) if kind else detect(config, draft.programs, KINDS)
    if kind == "fairseq" and command:
        fairseq.fix_switch_values(config)
    KINDS[kind][1](config if kind in [tool.kind for tool in TOOLS] else whole, draft)
    if all(whole.at(*key).value is None for key in whole.outcomes):
        raise InputError(f"{path}: has no setting for {KINDS[kind][0]} that optlab knows")
    if draft.axes.get("parallel", {}).get("ranks") == 1:
        draft.notes.append("It runs on one rank, which shards nothing. Set ranks to your devices.")
    suite = draft.suite()
    configs = [whole, *draft.included]
    if defaults := [f"{key} {x}" for each in configs for key, x in each.defaults.items()]:
        draft.notes.append(f"Defaults that the suite writes out: {', '.join(defaults)}.")
    left_out = [
        replace(each, place=each.place.removeprefix(f"{path.parent}/"))
        for config in configs
        for each in config.left_out()
    ]
    return Conversion(path.name, kind, suite, draft.notes, left_out, draft.warnings)


def _known(kind: str) -> str:
    names = {canonical(name): name for name in KINDS} | _ALIASES
    if canonical(kind) not in names:
        raise InputError(f"--from: unknown kind '{kind}'. {suggest(kind, KINDS)}")
    return names[canonical(kind)]


def _arguments_section(config: Config) -> Config:
    """Some projects keep Trainer's arguments under a key of their own."""
    name = config.first("training_args", "training_arguments", "trainer_args")
    return config.at(name) if config.at(name).names() else config
