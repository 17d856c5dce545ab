"""The manual's examples run, its commands parse, and its links lead somewhere."""

import ast
import glob
import importlib
import pkgutil
import re
import runpy
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import somcaps
from somcaps import cli
from tests.conftest import ROOT

README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *DOCS]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
SHAPE = r"\(\d+,[\d, ]*\)"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def fences(page, *languages):
    return [code for language, code in FENCE.findall(read(page)) if language in languages]


def examples(page):
    return fences(page, "python", "py")


def commands(page):
    """Return the words of each line of the page's shell blocks, without the variables set in front."""
    lines = "".join(fences(page, "sh", "powershell")).replace("\\\n", " ").splitlines()
    found = [
        shlex.split(re.sub(r"^(\w+=\S+ )+", "", line.replace("\\", "/")), comments=True) for line in lines
    ]
    return [words for words in found if words]


def somcaps_arguments(words):
    """Return what a command passes to the somcaps command, or None if it does not run it."""
    if words[:2] == ["make", "train"]:
        return ["train", *shlex.split("".join(words[2:]).removeprefix("ARGS="))]
    if words[0].rpartition("/")[2] == "somcaps":
        return words[1:]
    return words[words.index("somcaps") + 1 :] if "-m somcaps " in " ".join(words) else None


def run_example(code, namespace, name):
    """Run the code, and hold each statement's tensors to the shapes that its comment starts with."""
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            value = eval(compile(ast.Expression(statement.value), name, "eval"), namespace)
        else:
            exec(compile(ast.Module([statement], []), name, "exec"), namespace)
            value = (
                eval(ast.unparse(statement.targets[0]), namespace) if type(statement) is ast.Assign else ()
            )
        comment = code.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        if claim := re.match(rf"{SHAPE}((, | and ){SHAPE})*", comment):
            shapes = [ast.literal_eval(shape) for shape in re.findall(SHAPE, claim[0])]
            values = value if isinstance(value, tuple) else (value,)
            if len(values) == len(shapes) and all(isinstance(one, torch.Tensor) for one in values):
                assert [one.shape for one in values] == shapes, f"{name}: {ast.unparse(statement)}"


def deploy_made_up_flowers(page, folder):
    """Run the page's first commands, on pictures of two colours."""
    pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    noise = np.random.default_rng(0).integers(50, size=(10, 16, 16, 3))
    for name, colour in {
        "flowers/daisy": (200, 200, 0),
        "flowers/roses": (200, 0, 0),
        "new": (200, 0, 0),
    }.items():
        (folder / name).mkdir(parents=True)
        for index, pixels in enumerate(noise + colour):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.jpg")
    (folder / "new" / "0.jpg").rename("rose.jpg")
    for _, *words in commands(page)[:4]:
        words = [found for word in words for found in (glob.glob(word) if "*" in word else [word])]
        assert cli.main(words + (["--epochs", "10"] if words[0] == "train" else [])) == 0


def train_briefly(page, folder):
    assert cli.main(["train", "--limit", "32", "--epochs", "1"]) == 0


def write_made_up_cells(page, folder):
    pandas, _, _ = map(pytest.importorskip, ("pandas", "sklearn", "itables"))
    kinds, noise = np.arange(300) % 3, np.random.default_rng(0).normal(size=(300, 3))
    cells = pandas.DataFrame(5 * np.eye(3)[kinds] + noise, columns=["CD4", "CD8", "CD19"])
    cells.assign(gate=cells.columns[kinds]).to_csv(folder / "cells.csv", index=False)


# What a page takes the reader to have done already, and what it says that its examples give.
BEFORE = {
    "your-images.md": deploy_made_up_flowers,
    "training.md": train_briefly,
    "maps.md": write_made_up_cells,
    "explorer.md": lambda page, folder: [pytest.importorskip(name) for name in ("sklearn", "itables")],
    "README.md": lambda page, folder: [pytest.importorskip(name) for name in ("sklearn", "itables")],
}
AFTER = {
    "layers.md": lambda names, printed: names["accuracy"] > 0.9,
    "your-images.md": lambda names, printed: "roses" in printed.splitlines(),
    "constellations.md": lambda names, printed: names["result"].objects.tolist() == [0, 0, -1, 0, 0],
}


@pytest.mark.filterwarnings("ignore::somcaps.datasets.SampleWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page == README else pytest.mark.slow, id=page.name)
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    if page.name in BEFORE:
        BEFORE[page.name](page, tmp_path)
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        run_example(code, namespace, page.name)
    if page.name in AFTER:
        assert AFTER[page.name](namespace, capsys.readouterr().out)


@pytest.mark.parametrize(
    "code", ["x = torch.ones(2, 3)  # (3, 2)", "torch.ones(2), torch.ones(1)  # (2,), (2,)"]
)
def test_a_wrong_shape_in_a_comment_fails(code):
    with pytest.raises(AssertionError):
        run_example(code, {"torch": torch}, "example")


@each(PAGES)
def test_no_block_of_code_escapes_by_its_label(page):
    labels = {language for language, _ in FENCE.findall(read(page))}
    assert labels <= {"python", "py", "sh", "powershell", "text", "toml", "yaml", "json", "csv"}


@each(PAGES)
def test_commands_parse_and_name_what_exists(page):
    for words in commands(page):
        if (arguments := somcaps_arguments(words)) is not None and arguments != ["--version"]:
            cli._parse(arguments)
        if words[:2] == ["python", "-m"] and words[2].startswith(("benchmarks.", "tests.")):
            path = ROOT / words[2].replace(".", "/")
            assert path.with_suffix(".py").is_file() or (path / "__main__.py").is_file(), words
        if words[0] == "python" and words[1].startswith("examples/"):
            assert (ROOT / words[1]).is_file(), words
    text = read(page)
    for target in re.findall(r"(?:^|`)make ([a-z]+)(?=`|$|  | ARGS)", text, re.M):
        assert re.search(rf"^{target}\b.*:", read(ROOT / "Makefile"), re.M), f"make {target}"
    for extra in [name for names in re.findall(r'"\.\[([a-z,]+)\]"', text) for name in names.split(",")]:
        assert f"\n{extra} = [" in read(ROOT / "pyproject.toml"), f"the extra {extra}"


@pytest.mark.parametrize("name", ["train", "evaluate", "predict", "export", "check"])
def test_the_manual_has_every_flag_and_invents_none(name, capsys):
    with pytest.raises(SystemExit):
        cli._parse([name, "--help"])
    flags = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out.partition("\n\n")[0])) - {"--help"}
    text = "".join(map(read, PAGES))
    assert [flag for flag in flags if not re.search(rf"{flag}(?![a-z-])", text)] == []
    quoted = " ".join(re.findall(rf"`somcaps {name}\b([^`\n]*)`", text))
    assert set(re.findall(r"--[a-z][a-z-]+", quoted)) - {"--help"} <= flags


@each(PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)# ]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page.name for page in DOCS if f"docs/{page.name}" not in read(README)] == []


def test_the_page_on_installing_lists_every_extra():
    extras = read(ROOT / "pyproject.toml").partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    cells = re.findall(r"^\| (`[a-z`, ]+`) \|", read(ROOT / "docs" / "installing.md"), re.M)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(re.findall(r"^(\w+) = ", extras, re.M))


def test_the_citation_has_the_version():
    assert f"\nversion: {somcaps.__version__}\n" in read(ROOT / "CITATION.cff")


def site_hooks():
    pytest.importorskip("mkdocstrings_handlers.python", reason="needs the docs extra")
    return runpy.run_path(str(ROOT / "docs" / "site" / "pages.py"))


def test_the_api_reference_has_every_public_name():
    site = site_hooks()
    pages = {module.path: site["api_page"](module) for module in site["public_modules"]()}
    below = [
        f"somcaps.{found.name}" for found in pkgutil.iter_modules(somcaps.__path__) if found.name[0] != "_"
    ]
    modules = [
        module for module in map(importlib.import_module, ["somcaps", *below]) if hasattr(module, "__all__")
    ]
    assert sorted(pages) == sorted(re.findall(r"^\| `([\w.]+)` \|", read(ROOT / "docs" / "api.md"), re.M))
    for module in modules:
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            assert path in pages or f"::: {path}\n" in pages[module.__name__]
            assert getattr(module, name).__doc__, f"{path} has no docstring"


def test_the_site_warns_of_an_api_page_that_did_not_render(caplog):
    check = site_hooks()["on_page_content"]
    page = SimpleNamespace(file=SimpleNamespace(src_uri="api/somcaps.md"), markdown="::: somcaps.squash")
    check('<h2 id="somcaps.squash"><code>&gt;&gt;&gt; squash(x)</code>', page)
    assert not caplog.records
    check("<p>Args:\n&gt;&gt;&gt; squash(x)</p>", page)
    assert len(caplog.records) == 3
