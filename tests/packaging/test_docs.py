"""The examples and the links of README.md and of every page in docs/.

A page's `python` blocks run in order, in one namespace. A `text` block right after one is what it
prints, where `...` stands for anything. A fragment that cannot run alone is fenced as `py`.
"""

import doctest
import inspect
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import torchops

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(
    r"^(?P<indent> *)```python\n(?P<code>.*?)^ *```$(?:\s*```text\n(?P<output>.*?)^ *```$)?",
    re.MULTILINE | re.DOTALL,
)
# The target of [text](target), of an HTML attribute, or of a line "[label]: target".
LINK = re.compile(r'(?:\]\(|\b(?:src|href)="|^\[[^]^]+\]: +)([^\s)"]+)', re.MULTILINE)
# What differs from one reader to the next: the CPU with its vector width, and a place in a file.
VARIES = re.compile(r'\b(?:DEFAULT|AVX2|AVX512) +\d+|File ".*", line \d+')


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """Those that GitHub gives the headings. A repeated one gets a number."""
    found = set()
    for heading in re.findall(r"^#+ +(.+)", FENCED.sub("", read(page)), re.MULTILINE):
        words = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.strip().lower())
        anchor = stem = words.replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        found.add(anchor)
    return found


@each([page for page in PAGES if "```python" in read(page)])
def test_examples_run_and_print_what_is_shown(page, capsys, monkeypatch, tmp_path):
    text, namespace = read(page), {"__name__": "__main__"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python")
    for package in re.findall(r"^ *(?:import|from) (torchvision|timm|transformers)", text, re.M):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)

    for example in examples:
        line = text.count("\n", 0, example.start("code"))
        code = re.sub(f"^{example['indent']}", "", example["code"], flags=re.MULTILINE)
        exec(compile("\n" * line + code, page, "exec"), namespace)  # with the page's line numbers
        printed = capsys.readouterr().out
        if shown := example["output"]:
            assert doctest.OutputChecker().check_output(
                VARIES.sub("?", shown),
                VARIES.sub("?", printed),
                doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
            ), f"{page.name}:{line} prints:\n{printed}"


@each(PAGES)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    broken = []
    for link in LINK.findall(prose):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "add_bias",
        "activation",
        "bias_act",
        "gated",
        "binary",
        "fill_",
        "batch_norm",
        "group_norm",
    ],
)
def test_the_reference_has_the_signature(name):
    parameters = inspect.signature(getattr(torchops, name)).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    page = " ".join(read(ROOT / f"docs/{'norms' if 'norm' in name else 'reference'}.md").split())
    assert f"torchops.{name}{signature}".replace("'", '"') in page
