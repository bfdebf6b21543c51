"""Runs every example in the docstrings and the manual, and checks links and docstring coverage."""

import doctest
import inspect
import re
from annotationlib import Format
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

import unspeckle
from tests.test_released_api import get_command_options
from unspeckle.simulation.scenes import simulate_indexed_scene

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SKIP_MARKER = "<!-- not run -->"  # on the line above a code block


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def list_code_blocks(page, language):
    return [
        token.content
        for previous, token in pairwise(parse_page(page))
        if token.type == "fence" and token.info == language and SKIP_MARKER not in previous.content
    ]


def list_anchors(page):
    """The anchor of each heading, by GitHub's rule."""
    return {
        re.sub(r"[^\w\- ]", "", token.content.lower()).replace(" ", "-")
        for previous, token in pairwise(parse_page(page))
        if previous.type == "heading_open"
    }


def list_doctest_modules():
    return [
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(SOURCE.rglob("*.py"))
        if ">>> " in path.read_text("utf-8")
    ]


def get_file_name(path):
    return path.name


@pytest.mark.parametrize("module_name", list_doctest_modules())
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(import_module(module_name))
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page, "python")], ids=get_file_name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unspeckle.write_phase("map.tif", simulate_indexed_scene((96, 96), "holography", 0, 0).phase)
    namespace = {}
    for number, code in enumerate(list_code_blocks(page, "python"), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_file_name)
def test_shell_examples_use_existing_options(page):
    script = "".join(list_code_blocks(page, "sh")).replace("\\\n", " ")
    for command, arguments in re.findall(r"(?m)(?:^|/)unspeckle ([a-z]+)([^\n&|]*)", script):
        assert set(re.findall(r" (--?[a-z][\w-]*)", arguments)) <= get_command_options(command)


@pytest.mark.parametrize("page", PAGES, ids=get_file_name)
def test_relative_links_resolve(page):
    inline_tokens = [child for token in parse_page(page) for child in token.children or ()]
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens]
    broken_links = []
    for url in map(urlsplit, filter(None, links)):
        if url.scheme:
            continue
        target = page.parent / url.path if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in list_anchors(target)):
            broken_links.append(url.geturl())
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", unspeckle.__all__)
def test_public_docstrings_describe_every_parameter(name):
    member = getattr(unspeckle, name)
    assert member.__doc__
    if inspect.isfunction(member):
        documented = re.findall(r"^    \**(\w+):", inspect.getdoc(member), re.MULTILINE)
        signature = inspect.signature(member, annotation_format=Format.STRING)
        assert set(signature.parameters) <= set(documented)
