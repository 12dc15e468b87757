"""Converting a file: detecting which tool it is for, and writing the suite."""

import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from optlab.catalog.option import canonical
from optlab.config.document import parse_document
from optlab.config.limits import MAX_BYTES
from optlab.convert import deepspeed, fairseq, trainer, valle
from optlab.convert.command_line import looks_like_arguments, parse_arguments
from optlab.convert.config import Config, LeftOut
from optlab.convert.draft import Draft
from optlab.errors import InputError, suggest
from optlab.files import read_text

KINDS: dict[str, tuple[str, Callable[[Config, Draft], None]]] = {
    "deepspeed": ("DeepSpeed", deepspeed.convert),
    "hf": ("Hugging Face's Trainer", trainer.convert),
    "swift": ("ms-swift", trainer.convert_swift),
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

    def remarks(self) -> list[str]:
        """Notes that are safe to print and to write as comments. They quote no dropped value."""
        lines = [f"Converted from {self.source}, as a config for {KINDS[self.kind][0]}."]
        lines += [f"- {note}" for note in self.notes]
        lines.append("Not carried over:" if self.left_out else "Every key was carried over.")
        lines += [f"- {each.key} ({each.place}): {each.why}." for each in self.left_out]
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


def convert_file(path: Path, kind: str | None = None) -> Conversion:
    """`kind` is a key of KINDS, and by default is detected from the file's keys."""
    text, draft = read_text(path, MAX_BYTES), Draft(path.absolute().parent)
    command = None
    if path.suffix.lower() not in (".json", ".yaml", ".yml") and looks_like_arguments(text):
        command = parse_arguments(text, str(path))
        draft.notes += [f"The command on line {n} is not read." for n in command.other_lines]
        draft.notes += command.repeats
    whole = Config(command.document if command else parse_document(text, str(path)))
    if not whole.names():
        raise InputError(f"{path}: holds no settings: no mapping, and no command with options")
    config = _arguments_section(whole)
    kind = _known(kind) if kind else _detect(config, command.words if command else [])
    if kind == "fairseq" and command:
        fairseq.fix_switch_values(config)
    KINDS[kind][1](config if kind in ("hf", "swift") else whole, draft)
    if all(whole.at(*key).value is None for key in whole.outcomes):
        raise InputError(f"{path}: has no setting for {KINDS[kind][0]} that optlab knows")
    if draft.axes.get("parallel", {}).get("ranks") == 1:
        draft.notes.append("It runs on one rank, which shards nothing. Set ranks to your devices.")
    suite = draft.suite()
    configs = [whole, *draft.included]
    if defaults := [f"{key} {x}" for each in configs for key, x in each.defaults.items()]:
        draft.notes.append(f"Defaults that the suite writes out: {', '.join(defaults)}.")
    left_out = [
        LeftOut(each.place.removeprefix(f"{path.parent}/"), each.key, each.why)
        for config in configs
        for each in config.left_out()
    ]
    return Conversion(path.name, kind, suite, draft.notes, left_out)


def _known(kind: str) -> str:
    names = {canonical(name): name for name in KINDS} | _ALIASES
    if canonical(kind) not in names:
        raise InputError(f"--from: unknown kind '{kind}'. {suggest(kind, KINDS)}")
    return names[canonical(kind)]


def _arguments_section(config: Config) -> Config:
    """Some projects keep Trainer's arguments under a key of their own."""
    name = config.first("training_args", "training_arguments", "trainer_args")
    return config.at(name) if config.at(name).names() else config


def _detect(config: Config, words: list[str]) -> str:
    source, names = config.document.source, set(config.names())
    if "workload" in names:
        raise InputError(f"{source}: is a suite already. Run it with: optlab run")
    programs = [Path(word).name for word in words]
    if any(program.startswith("fairseq") for program in programs):
        return "fairseq"
    if "swift" in programs:
        return "swift"
    sections = {name for name in names if isinstance(config.peek(name), dict | list)}
    scores = {
        "vall-e": 2 * len(sections & valle.KEYS),
        "deepspeed": len(names & deepspeed.KEYS)
        + len(sections & {"fp16", "bf16"})
        + sum(config.at(name).has("type") for name in ("optimizer", "scheduler")),
        "fairseq": len(names & fairseq.KEYS),
        "hf": sum(bool(trainer.KEYS.fullmatch(name)) for name in names),
    }
    best = max(scores, key=scores.__getitem__)
    if list(scores.values()).count(scores[best]) > 1:
        raise InputError(
            f"{source}: its keys do not tell which tool it is for. "
            f"Name one with --from: {', '.join(KINDS)}."
        )
    return "swift" if best == "hf" and trainer.is_swift(config) else best
