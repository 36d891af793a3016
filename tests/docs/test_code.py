"""Runs the code of each page, top to bottom, in one folder and one namespace.

A comment above a block changes that: `<!-- run in full -->` keeps its counts, and
`<!-- not run: why -->` has only its syntax, names and flags checked, like the code within prose.
The scripts that pages take from examples/ are run by test_examples.py.
"""

import ast
import contextlib
import functools
import io
import re
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest
import yaml

import rollwright as rw
from rollwright.cli.main import main, parse_train
from rollwright.experiments.config import Config
from tests.docs import shrinking
from tests.docs.pages import PAGES, ROOT

SHOWN, SHELL = ("text", "json"), ("sh", "console")


def commands(block):
    """Each command of a shell block, as its words."""
    for line in block.text.replace("\\\n", " ").splitlines():
        if block.language == "sh" or line.startswith("$ "):
            parts = line.removeprefix("$ ").split(" && ")
            yield from filter(None, (shlex.split(part, comments=True) for part in parts))


def is_run(block):
    if block.language in SHOWN or block.mark.startswith("not run: "):
        return False
    return block.language not in SHELL or any(words[0] == "rollwright" for words in commands(block))


def run(block, page, namespace):
    assert block.mark in ("", "run in full")
    if block.file_name:
        path = Path(block.file_name)
        path.write_text(block.text, encoding="utf-8")
        if block.language == "yaml" and "algorithms" in (values := yaml.safe_load(block.text)):
            main(["sweep", block.file_name, "--dry-run"])
            path.write_text(yaml.safe_dump(shrinking.sweep(values)), encoding="utf-8")
    elif block.language == "python":
        text = "\n" * (block.line + 1) + block.text  # so that tracebacks show the page's lines
        exec(compile(text if block.mark else shrinking.python(text), page.path, "exec"), namespace)
    else:
        assert block.language in SHELL, "a file must start with a comment that names it"
        for program, *words in commands(block):
            if program == "rollwright":
                main(words if block.mark else shrinking.command(words))


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, page.blocks))], ids=str)
def test_a_page_runs(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # as for a script or a command in this folder
    namespace, written, used = {"__name__": "__main__"}, set(), set()
    for block in filter(is_run, page.blocks):
        run(block, page, namespace)
        if block.file_name:
            written.add(block.file_name)
            continue
        for name in written:
            sys.modules.pop(name.removesuffix(".py"), None)
        used |= {name for name in written if name.removesuffix(".py") in block.text}
    assert used == written, "a file is shown, but nothing reads it"


@functools.cache
def help_of(*words):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        main([*words, "--help"])
    return output.getvalue()


def check_command(program, *words):
    """As much as can be known without running it."""
    is_own = words[:1] == ("train",) and ":" in "".join(words[1:2])  # it has flags of its own
    if program == "rollwright" and words and re.fullmatch("[a-z]+", words[0]) and not is_own:
        flags = {word for word in words if word.startswith("--")}
        is_training = words[0] == "train" and len(words) > 1 and words[1].isidentifier()
        learner = words[words.index("--learner") :][:2] if "--learner" in words else ()
        known = re.findall(r"--[\w-]+", help_of(*words[: 1 + is_training], *learner))
        assert flags <= {*known}
    elif program == "make" and words:
        assert re.search(f"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
            assert {*extras.split(",")} <= {*project["optional-dependencies"]}
    for word in (program, *words):
        if re.fullmatch(r"(benchmarks|docs|examples|src|tests)/[\w./-]*", word):
            assert (ROOT / word).exists()


def check_training(command):
    """A whole `train` command that is not run must still describe a valid run."""
    if re.match(r"rollwright train [a-z]\w+ \w", command) and not re.search(
        r"--config|--from|\w:\w", command
    ):
        job, settings = parse_train(shlex.split(command, comments=True)[2:])
        Config.resolve(job.algorithm, job.env, settings, None, job.preset)


def check_names(text):
    for dotted in re.findall(r"\brw((?:\.\w+)+)", text):
        owner = rw
        for name in dotted[1:].split("."):
            if isinstance(owner, types.ModuleType):
                assert name in owner.__all__, f"rw{dotted} is not public"
            owner = getattr(owner, name)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_names_flags_targets_and_extras_that_a_page_mentions_exist(page):
    for span in page.code_spans:
        check_names(span)
        check_command(*span.split())
        check_training(span)
    for block in page.blocks:
        check_names(block.text)
        if block.language == "python":
            ast.parse(block.text)
        for words in commands(block) if block.language in SHELL else ():
            check_command(*words)
            check_training(shlex.join(words))
