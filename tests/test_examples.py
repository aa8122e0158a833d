"""The examples, and every Python block of the docs, run as a user would run them."""

import doctest
import inspect
import os
import re
import runpy
import subprocess
import sys

import pytest
from helpers import ROOT, python

import dtype_bridge as db

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT / "examples", env=os.environ | variables, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cudnn_fp4_graph", "FP4_E2M1 [1, 256, 128] [32768, 1, 256]\noutput data_type.BFLOAT16"),
        ("cute_kernel", "compiled for Float4E2M1FN (32, 32)"),
        ("triton_mxfp8", "read fp8e4nv"),
        ("register_library", "<class 'ctypes.c_float'> torch.int8"),
    ],
)
def test_an_example_runs(name, expected):
    assert expected in run(f"{name}.py", TRITON_INTERPRET="1")


@pytest.mark.driver
def test_the_demo_gives_errors_and_verdicts():
    printed = run("demo.py")
    # Each e4m3 operand is off by 2.65%, root mean square, and two such errors add up to 3.75%.
    assert [float(n) for n in re.findall(r"([\d.]+)%", printed)] == pytest.approx([3.75] * 2, 0.1)
    assert len(re.findall(r"a100 +emulated", printed)) == 2
    assert len(re.findall(r"h100 +native", printed)) == 2


@pytest.mark.driver
def test_the_test_for_users_passes():
    python("import test_native_on_b200 as t; t.test_the_up_projection_is_native_on_b200()",
           cwd=ROOT / "examples")  # fmt: skip


def blocks(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.driver
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_docs_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for kind, code in blocks(page):
        if kind == "python":
            exec(code, names)
        else:
            transcript = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert not runner.run(transcript, clear_globs=False).failed
            names = transcript.globs


@pytest.mark.parametrize(
    "page", ["types", "formats", "schemes", pytest.param("graphs", marks=pytest.mark.driver)]
)
def test_the_generated_tables_are_current(page):
    regenerated = runpy.run_path(ROOT / "docs/generate.py")["regenerated"](page)
    assert (ROOT / f"docs/{page}.md").read_text() == regenerated, "Run python docs/generate.py"


def test_the_reference_lists_every_public_name_and_argument():
    sections = (ROOT / "docs/api.md").read_text().split("\n## ")[1:]
    for module, reference in zip((db, db.models, db.checkpoints), sections, strict=True):
        for name in module.__all__:
            assert re.search(rf"`{name}\b", reference), name
            if inspect.isfunction(function := inspect.unwrap(getattr(module, name))):
                listed = re.findall(r"\w+", re.search(rf"`{name}\(.*?\)`", reference)[0])
                assert set(inspect.signature(function).parameters) <= set(listed), name
