"""Every Python and shell block of the manual runs: in order, each page in one namespace and one empty folder.

CONTRIBUTING.md lists the comments that steer this.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.r.support import require_r

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([a-z ]+)(?:: ([^\n]*))? -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    line: int
    mark: str | None
    value: str | None
    language: str
    text: str


@pytest.fixture
def postgres_in_docs(request):
    database = request.getfixturevalue("postgres")
    database.run("CREATE SCHEMA archive")
    return {"postgresql://me@localhost/shop": database.url}


def examples(page):
    text = page.read_text()
    blocks = [Block(text.count("\n", 0, found.start(4)), *found.groups()) for found in BLOCK.finditer(text)]
    return [
        block
        for block in blocks
        if block.mark != "not run" and (block.mark in ("file", "output") or block.language in ("python", "sh"))
    ]


def replacements(page, request):
    """Starts the fixtures that the page names. One whose value is a dict says what to replace in the examples."""
    lists = re.findall(r"^<!-- fixtures: (.*) -->$", page.read_text(), re.MULTILINE)
    values = [request.getfixturevalue(name.strip()) for names in lists for name in names.split(",")]
    return {old: new for value in values if isinstance(value, dict) for old, new in value.items()}


def run_shell(block, where):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", block.text],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == (int(block.value) if block.mark == "exit" else 0), f"{where}\n{done.stdout}"
    assert "Traceback" not in done.stdout, f"{where}\n{done.stdout}"
    return done.stdout


def is_in(shown, printed):
    """Whether the lines shown were printed, apart from spacing and times. Three dots match anything."""
    shown, printed = (" ".join(re.sub(r"\d+\.\d\d s\b", "0 s", text).split()) for text in (shown, printed))
    return re.search(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed) is not None


def uses_r(page):
    return any(re.search(r"r_function(\(| =)|rowmill r ", block.text) for block in examples(page))


def make_page_parameter(page):
    uses_service = uses_r(page) or re.search(r"^<!-- fixtures: ", page.read_text(), re.MULTILINE)
    return pytest.param(page, id=page.name, marks=[pytest.mark.service] if uses_service else [])


@pytest.mark.slow
@pytest.mark.parametrize("page", [make_page_parameter(page) for page in PAGES if examples(page)])
def test_examples_run(page, working_directory, request, capsys):
    blocks, namespace, printed = examples(page), {"__name__": "__main__"}, ""
    if uses_r(page):
        require_r()
    if any("examples/" in block.text for block in blocks):
        Path("examples").symlink_to(ROOT / "examples")
    replaced = replacements(page, request)
    for block in blocks:
        where = f"{page.name}, line {block.line}"
        for old, new in replaced.items():
            block.text = block.text.replace(old, str(new))
        if block.mark == "file":
            Path(block.value).parent.mkdir(parents=True, exist_ok=True)
            Path(block.value).write_text(block.text)
        elif block.mark == "output":
            assert is_in(block.text, printed), f"{where}\n{printed}"
        elif block.language == "sh":
            printed = run_shell(block, where)
        else:
            exec(compile("\n" * block.line + block.text, str(page), "exec"), namespace)
            printed = "".join(capsys.readouterr())


def test_shown_output_is_compared():
    assert is_in("a: 2 rows, 0.01 s\n...\nend", "a:  2 rows, 1.25 s\nmore\nend\n")
    assert not is_in("a: 2 rows", "a: 3 rows")


def test_the_readme_leads_to_every_page():
    tables = (ROOT / "README.md").read_text() + (ROOT / "docs/performance.md").read_text()
    assert [page.name for page in PAGES if page.parent != ROOT and f"{page.name})" not in tables] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r'(?:\]\(|src(?:set)?=")(?!https?:)([^)#"\s]*)#?([^)"\s]*)', BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
