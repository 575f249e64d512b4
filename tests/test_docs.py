"""Runs the Python blocks of every page at the root and under docs/, and follows their links.

A page's blocks run in order, in one namespace that starts empty, in a temporary folder. The folder holds the files of
JAX_LSTM_TEST_DATA or, without them, a `segmentation-3.0.onnx` with random weights. A block inside an HTML comment runs
too, which serves for set-up that a reader need not see. A line `<!-- needs: gpu -->` just before a block leaves it out
where there is no Hopper GPU; `data` stands for the real models, and any other word for a module that must be installed.
"""

import doctest
import importlib.util
import os
import re
import shutil
import textwrap
from pathlib import Path

import pytest

import quickstart
from devices import has_kernels

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:<!-- needs: ([\w, ]+) -->\s*)?^ *```py(?:thon)?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
DATA = os.environ.get("JAX_LSTM_TEST_DATA")


def available(need):
    if need == "gpu":
        return has_kernels()
    return bool(DATA) if need == "data" else importlib.util.find_spec(need) is not None


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_page(page, tmp_path, monkeypatch):
    if DATA:
        for file in filter(Path.is_file, Path(DATA).iterdir()):
            shutil.copyfile(file, tmp_path / file.name)
    else:
        quickstart.write_model(tmp_path / "segmentation-3.0.onnx")
    monkeypatch.chdir(tmp_path)

    text, namespace, lacking = page.read_text(), {"__name__": "__main__"}, set()
    for block in BLOCK.finditer(text):
        if missing := {need for need in re.findall(r"\w+", block[1] or "") if not available(need)}:
            lacking |= missing
            continue
        # Blank lines in front make a traceback give the page's own line numbers.
        code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(code, page, "exec"), namespace)
    if lacking:
        pytest.skip(f"ran all but the blocks that need {', '.join(sorted(lacking))}")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen", "nnx", "_flax.rnn.linen", "_flax.rnn.nnx"])
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"jax_lstm.{name}"))
    assert results.attempted and not results.failed
