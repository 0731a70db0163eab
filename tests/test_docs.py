"""The manual's code runs, and its links lead somewhere."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest
import zoo

import bpfast
from bpfast.formats.files import MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors_of(page):
    """As GitHub names a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(code_of(page))
    if re.search(r"^(import|from) torch\b", code, re.M):
        pytest.importorskip("torch")
    if "import skl2onnx" in code:
        request.getfixturevalue("skl2onnx")
    if "sklearn.callback" in code:
        pytest.importorskip("sklearn.callback", reason="scikit-learn has callbacks from 1.9")
    exec(compile(code, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_to_headings_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))
    missing = [
        f"{path}#{anchor}"
        for path, anchor in links
        if anchor not in anchors_of(page.parent / (path or page.name))
    ]
    assert missing == []


@pytest.mark.parametrize("name", MODELS)
def test_a_models_docstring_examples_run(name):
    # Its `__module__` is "bpfast", so doctest does not find it in the module that defines it.
    model, runner = getattr(bpfast, name), doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(model, name, module=False, globs={name: model}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_the_demo_prints_the_same_accuracy_twice(capsys):
    runpy.run_path(ROOT / "examples" / "demo.py")
    first, second = re.findall(r"accuracy (\S+)% in", capsys.readouterr().out)
    assert first == second
    assert float(first) > 95


def test_the_policy_learns_to_balance_its_pole(capsys):
    runpy.run_path(ROOT / "examples" / "policy_gradient.py")
    first, *_, last = map(int, re.findall(r"up for (\d+)", capsys.readouterr().out))
    assert first < 50 < 150 < last


def test_the_csv_example_predicts(tmp_path, monkeypatch, capsys):
    zoo.FRAME.assign(label=zoo.TEXT).to_csv(tmp_path / "table.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "table.csv"), "label"])
    runpy.run_path(ROOT / "examples" / "csv_to_predictions.py")
    assert float(capsys.readouterr().out.split()[-1]) > 0.7
