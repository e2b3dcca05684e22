"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_ONLY = ["components", "models", "problems"]


@pytest.mark.parametrize("name", ["README", *(f"docs/{name}" for name in PYTHON_ONLY)])
def test_examples_that_stand_alone_run_as_they_are(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"{name}.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_all_other_examples_run_on_a_tiny_budget():
    pages = [page for page in PAGES if page.stem not in PYTHON_ONLY]
    command = [sys.executable, Path(__file__).with_name("run_examples.py"), *pages]
    # torch has no compilation to wait for.
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Leaderboard" in result.stdout


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
