"""Reading the options of a command line or shell script. Nothing in it is run."""

import operator
import re
from dataclasses import dataclass, field
from typing import Any

from optlab.config.document import Document
from optlab.config.limits import MAX_CHARACTERS, MAX_WRITTEN, TOO_LONG, TOO_MANY
from optlab.errors import InputError

_JOINED = "\r"
"""Placeholder for a line continuation, which separates words but does not end a command."""
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_TOKEN = re.compile(
    rf"""(?P<end>[\n;|&()]|\d?[<>])|[^\S\n]+|\#[^\n\r]*"""
    rf"""|(?P<word>(?:{_QUOTED}|\$\([^)\n]{{0,500}}\)+|[^\s'"\\;|&<>()])+)|(?P<stray>.)""",
    re.DOTALL,
)
_CONTINUED = re.compile(r"[ \t\r]+[^\s#;&|]")
_PIECE = re.compile(rf"""{_QUOTED}|[^'"\\]+""", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]{0,500}))?\})")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+*([a-z_]+)\.(\w+)=(.*)")
"""Hydra's `section.key=value`."""
_ARITHMETIC = re.compile(
    r"\$\((?:expr +|\( *)(\d{1,18}) *\\?([-+*/]) *([1-9]\d{0,17}) *\)\)?(?!\))"
)
"""`$(expr 16 / 2)` or `$((16 / 2))`: one operation on whole numbers, and nothing more."""
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_BLOCKS = dict.fromkeys(("if", "case", "for", "while", "until"), 1)
_BLOCKS |= dict.fromkeys(("fi", "esac", "done"), -1)
_BEFORE_COMMAND = ("export", "local", "readonly", "declare", "then", "else", "do")
_LONGEST_VALUE = 10_000


@dataclass
class Command:
    document: Document
    words: list[str]
    """The positional words, such as the program's name."""
    other_lines: list[int]
    """Where the script's other commands with options start."""
    repeats: list[str] = field(default_factory=list)
    """A note for each repeated option. As in argparse, the last value wins."""
    open_lines: list[int] = field(default_factory=list)
    """Where a variable of unknown value stands between options."""


def looks_like_arguments(text: str) -> bool:
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    if not lines or re.match(r"\s*(\{|---|[\w.-]+:(\s|$))", "\n".join(lines)):
        return False
    return any(re.search(r"(^|\s)(--[A-Za-z]|[a-z_]+\.\w+=)", line) for line in lines)


def parse_arguments(text: str, source: str) -> Command:
    """The command that has the most options, with the script's own variables filled in."""
    commands, variables = _commands(text, source)
    parsed = [(_options(words, source), words[0][1]) for words in commands if words]
    parsed = [(command, line) for command, line in parsed if command.document.value]
    if not parsed:
        raise InputError(f"{source}: has no command with options such as --learning_rate 1e-4")
    chosen = max(parsed, key=lambda each: len(each[0].document.value))[0]
    chosen.other_lines = [
        line for other, line in parsed if other is not chosen and len(other.document.value) > 2
    ]
    if "NPROC_PER_NODE" in variables:  # how ms-swift is told to start several ranks
        chosen.document.value.setdefault("nproc_per_node", variables["NPROC_PER_NODE"])
    if variables.get("NNODES", "1") != "1":
        chosen.document.value.setdefault("nnodes", variables["NNODES"])
    return chosen


def _commands(text: str, source: str) -> tuple[list[list[tuple[str, int]]], dict[str, str]]:
    commands: list[list[tuple[str, int]]] = [[]]
    variables: dict[str, str] = {}
    line, characters, words = 1, 0, 0
    depth, chained = 0, False
    for token in _TOKEN.finditer(re.sub(r"\\[ \t]*\n", _JOINED, text)):
        if token["stray"] in ("'", '"'):
            raise InputError(f"{source}:{line}: a quotation mark is never closed")
        if token["end"]:
            chained = token["end"] in "&|"
        if token["end"] and commands[-1]:
            commands.append([])
        elif token["word"]:
            try:
                word = _expanded(token["word"], variables)
            except OverflowError:
                cause = f"a word is over {_LONGEST_VALUE:,} characters"
                raise InputError(f"{source}:{line}: {cause}") from None
            characters, words = characters + len(word), words + max(1, len(word.split()))
            if characters > MAX_CHARACTERS or words > MAX_WRITTEN:
                raise InputError(
                    f"{source}:{line}: {TOO_MANY if words > MAX_WRITTEN else TOO_LONG}"
                )
            if not commands[-1] and (assignment := _ASSIGNMENT.fullmatch(word)):
                # Whether a branch is taken is not known, so its variables stay unknown, unless
                # they are set for the command that follows them there.
                sure = not (depth or chained) or _CONTINUED.match(token.string, token.end())
                variables[assignment[1]] = assignment[2] if sure else f"${assignment[1]}"
            elif commands[-1] or word not in _BEFORE_COMMAND:
                depth = max(0, depth + (0 if commands[-1] else _BLOCKS.get(word, 0)))
                if [each for each, _ in commands[-1]] == ["for"]:
                    variables[word] = f"${word}"
                if not commands[-1] and word.startswith("-") and len(commands) > 1:
                    commands.pop()  # a file of options, one on each line
                # As in a shell, a variable outside quotation marks may hold several words.
                parts = word.split() if _VARIABLE.fullmatch(token["word"]) else [word]
                commands[-1] += [(part, line) for part in parts]
        line += token[0].count("\n") + token[0].count(_JOINED)
    return commands, variables


def _expanded(word: str, variables: dict[str, str]) -> str:
    """Raises OverflowError before it builds a word past the limit."""
    length = 0

    def value(found: re.Match[str]) -> str:
        nonlocal length
        text = variables.get(found[1] or found[2], found[0] if found[3] is None else found[3])
        if (length := length + len(text)) > _LONGEST_VALUE:
            raise OverflowError
        return text

    if len(word) > _LONGEST_VALUE:
        raise OverflowError
    if found := re.fullmatch(r'"?(\$\([^\'"]*\))"?', word):
        names = re.sub(r"(?<![\w${])([A-Za-z_]\w*)", r"$\1", found[1]) if "((" in word else found[1]
        if sum_ := _ARITHMETIC.fullmatch(_VARIABLE.sub(value, names)):
            return str(_OPERATIONS[sum_[2]](int(sum_[1]), int(sum_[3])))
    pieces = []
    for piece in _PIECE.findall(word):
        if piece[0] in "'\\":
            pieces.append(piece[1:-1] if piece[0] == "'" else piece[1:])
        else:
            inner = re.sub(r'\\(["\\])', r"\1", piece[1:-1]) if piece[0] == '"' else piece
            pieces.append(_VARIABLE.sub(value, inner))
    return "".join(pieces).replace(_JOINED, " ")


def _options(words: list[tuple[str, int]], source: str) -> Command:
    options: dict[str, Any] = {}
    command = Command(Document(options, source), [], [])
    name = None
    for word, line in words:
        if (option := _OPTION.fullmatch(word)) and word != "-m":
            name = option[1].replace("-", "_")
            _note_repeat(command, (name,), line)
            options[name] = True if option[2] is None else option[2]
            command.document.places[(name,)] = f"{source}:{line}"
            name = name if option[2] is None else None
        elif override := _OVERRIDE.fullmatch(word):
            section, key, value = override.groups()
            if not isinstance(options.get(section), dict):
                options[section] = {}
            _note_repeat(command, (section, key), line)
            options[section][key], name = value, None
            command.document.places[(section, key)] = f"{source}:{line}"
        elif options and word.startswith("$") and (name is None or options[name] is not True):
            command.open_lines.append(line)
            name = None
        elif name is None or word == "-m" or word.endswith(".py"):
            command.words.append(word)
            name = None
        elif (before := options[name]) is True:
            options[name] = word
        elif isinstance(before, list):
            before.append(word)
        else:
            options[name] = [before, word]
    return command


def _note_repeat(command: Command, key: tuple[str, ...], line: int) -> None:
    if first := command.document.places.get(key):
        lines = f"on line {first.rpartition(':')[2]} and again on line {line}"
        command.repeats.append(f"{'.'.join(key)} is set {lines}. The last value counts.")
