"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from pages import code_blocks

from shmcache.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [
    "../README.md",
    *sorted(str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md")),
]


@pytest.mark.parametrize("page", ["../README.md", "reference/api.md"])
def test_python_examples_run(page, pool_name):
    examples = code_blocks(page, "python")
    assert examples
    for example in examples:
        code = example.replace('"example"', repr(pool_name))
        assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def shell_lines():
    for page in PAGES:
        for block in code_blocks(page, "(?:sh|console)"):
            for line in block.replace("\\\n", " ").splitlines():
                yield line.removeprefix("$ ")


def test_shmcache_commands_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.jsonl").touch()
    lines = [line for line in shell_lines() if re.match(r"shmcache \w", line)]
    assert len(lines) > 10
    for line in lines:
        _, name, *flags = shlex.split(line.split(" &")[0], comments=True)
        main.get_command(click.Context(main), name).make_context(name, flags).close()


def test_make_targets_exist():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("mk/*.mk")])
    text = "\n".join([*shell_lines(), *((ROOT / "docs" / page).read_text() for page in PAGES)])
    named = set(re.findall(r"`make ([a-z][\w-]+)", text))
    named |= {line.split()[1] for line in shell_lines() if line.startswith("make ")}
    assert "test" in named
    assert named <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = (ROOT / "docs" / name).resolve()
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"(docs/{page})" not in readme] == []
