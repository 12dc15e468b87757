"""The manual's examples run, and what it names exists."""

import ast
import doctest
import importlib
import json
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer.main
from support.command import optlab

from optlab.catalog import AXES
from optlab.cli import app
from optlab.config.document import parse_document
from optlab.config.suite import load_suite
from optlab.data import locate
from optlab.schema.settings import Train

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for kind, text in FENCED.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def code(page):
    """Each line of a shell block, and each span of code in the text."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return lines + [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def found(pattern, texts=code):
    return [
        (page.name, x) for page in PAGES for text in texts(page) for x in re.findall(pattern, text)
    ]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


@pages_with("py")
def test_fragments_that_need_the_readers_own_files_are_python(page):
    assert all(ast.parse(block).body for block in blocks(page, "py"))


def write_files(page):
    """Save each block whose first line is a comment with a file's name."""
    for block in blocks(page, "python") + blocks(page, "yaml"):
        if named := re.match(r"# (\S+)\n", block):
            Path(named[1]).write_text(block)


@pytest.mark.slow
def test_the_optimizer_recipe_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/recipes.md"
    write_files(page)
    run = shlex.split(blocks(page, "sh")[-1], comments=True)[1:]
    assert optlab(*run, "seeds=0", "train.steps=10", "tune.trials=3")[0] == 0
    rows = json.loads(optlab("report", "results/mine", "--format", "json")[1])
    assert [(row["status"], row["tuned"]) for row in rows] == [("ok", True)] * 3


def test_the_own_model_page_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/your-model.md"
    write_files(page)
    run, report = (
        shlex.split(line, comments=True)[1:] for line in blocks(page, "sh")[0].splitlines()
    )
    assert optlab(*run, "seeds=0", "train.steps=40")[0] == 0
    assert ",accuracy" in optlab(*report)[1]
    rows = json.loads(optlab(*report[:2], "--format", "json")[1])
    assert [(row["status"], row["accuracy"] > 0.5) for row in rows] == [("ok", True)] * 2


@pages_with("yaml")
def test_yaml_examples_load_as_suites(page, tmp_path, monkeypatch):
    """A fragment gets the rest of a suite, and the reader's own files and downloads are faked."""
    monkeypatch.chdir(tmp_path)
    for finder in ("text", "images", "hf"):
        monkeypatch.setattr(locate, finder, lambda options, folder: (options, {}))
    for block in blocks(page, "yaml"):
        given = parse_document(block, page.name).value
        for target, name in re.findall(r'target: "([^:"]+):(\w+)"', block):
            path = Path(target if target.endswith(".py") else target.replace(".", "/") + ".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"def {name}(*args, **options): ...\n")
        if weights := given.get("train", {}).get("init_from"):
            Path(weights).parent.mkdir(parents=True, exist_ok=True)
            Path(weights).touch()
        if given.keys() <= set(AXES):
            given = {"matrix": given}
        rest = {} if "vary" in given else {"matrix": {"optimizer": ["adamw", "galore-adamw"]}}
        assert load_suite({"workload": "gpt", **rest, **given}).workloads


def test_commands_and_their_flags_exist():
    commands = typer.main.get_command(app).commands
    flags = {
        name: {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        for name, command in commands.items()
    }
    calls = found(r"(?:^|&& |-m |bin/)optlab ([a-z]+)([^#&|>]*)")
    assert {name for _, (name, _) in calls} <= commands.keys()
    used = [
        (page, name, x) for page, (name, rest) in calls for x in re.findall(r" (--?[a-z-]+)", rest)
    ]
    assert used
    assert [each for each in used if each[2] not in flags[each[1]]] == []
    known = set().union(*flags.values(), {"--help", "--version"})
    alone = found(r"^--(?!optlab-|benchmark-)[a-z-]+")  # the others are pytest's
    assert [each for each in alone if each[1] not in known] == []


def test_train_keys_exist():
    keys = found(r"(?:^|\s)train\.(\w+)")
    assert keys
    assert [each for each in keys if each[1] not in Train.model_fields] == []


def test_dotted_names_exist():
    def missing(name):
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            return True
        return False

    names = found(r"(?<![\w/-])optlab(?:\.\w+)+", lambda page: code(page) + blocks(page, "py"))
    assert names
    assert [each for each in names if missing(each[1])] == []


def test_paths_in_the_repository_exist():
    paths = found(r"(?<![\w/.-])(?:optlab|tests|bench|docs)/[\w/.-]*")
    assert paths
    assert [each for each in paths if not (ROOT / each[1]).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def leads_nowhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists():
            return True
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor else [""]
        return anchor not in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert list(filter(leads_nowhere, links)) == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in prose(PAGES[0])] == []


@pytest.mark.parametrize(
    "path",
    [p.relative_to(ROOT) for p in sorted(ROOT.glob("optlab/**/*.py")) if b">>> " in p.read_bytes()],
    ids=str,
)
def test_docstring_examples_run(path):
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted > failed == 0
