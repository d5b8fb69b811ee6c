"""The manual's examples print what it shows, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.S | re.M)
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")


def list_examples(page):
    """Return each block of Python, with the output that the page shows after it."""
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


def parse_output(text):
    """Return the words and the numbers. A page may wrap long lines."""
    return NUMBER.sub("#", text).split(), [float(number) for number in NUMBER.findall(text)]


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)], ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code, output in list_examples(page):
        exec(compile(code, page.name, "exec"), names)
        (words, numbers), (expected_words, expected_numbers) = map(
            parse_output, (capsys.readouterr().out, output)
        )
        assert words == expected_words, code
        assert numbers == pytest.approx(expected_numbers, rel=0.01, abs=0.002), code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
