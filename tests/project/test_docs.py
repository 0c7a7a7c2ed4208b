"""Each page's Python blocks run, in order, in an empty folder, and its links lead somewhere."""

import re

import pytest

from ckptfs._storage import registry
from tests.support.processes import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page):
    text = page.read_text()
    for match in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


# The tutorial's blocks are several files, which tests/conformance/test_tutorial.py runs.
WITH_CODE = [page for page in PAGES if any(blocks(page)) and page.name != "writing-a-backend.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        # A reader's bucket is not ours to call.
        assert not re.search(r"^[^#\n]*[\"'](gs|gcs|s3|https)://", block, re.MULTILINE)
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    targets = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    targets += [REPOSITORY / path for path in re.findall(r"`((?:tests|examples)/[\w/.-]+)", text)]
    assert [target for target in targets if not target.exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
