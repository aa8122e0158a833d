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

DRIVER = pytest.mark.driver
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT / "examples", env=os.environ | variables, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("cudnn_fp4_graph", "NVFP4.\ny is torch.bfloat16 [1, 200, 128]", marks=DRIVER),
        ("cute_kernel", "The cause is plain_scales_read_as_tiles"),
        ("triton_kernel", "\nmxfp4 "),
        ("register_library", "<class 'ctypes.c_float'> torch.int8"),
    ],
)
def test_an_example_runs(name, expected):
    assert expected in run(f"{name}.py")


@pytest.mark.slow
def test_the_training_example_plots_each_recipe(tmp_path):
    printed = run("train_in_low_precision.py", "8", str(tmp_path / "losses.svg"))
    losses = [float(loss) for loss in re.findall(r"held-out loss (.*)", printed)]
    assert len(losses) == 6 and max(losses) < 4.5  # Guessing gives 5.55.
    assert "mxfp8" in (tmp_path / "losses.svg").read_text()


@pytest.mark.slow
def test_the_diffusion_example_shrinks_a_real_pipeline_and_keeps_its_images():
    printed = run("convert_diffusion_pipeline.py", "4")
    held, original, psnr = map(float, re.findall(r"([\d.]+) [Md]B", printed))
    assert held < 0.3 * original and psnr > 25


@pytest.mark.slow
@pytest.mark.driver
def test_the_demo_gives_errors_and_verdicts():
    printed = run("demo.py")
    # Each e4m3 operand is off by 2.65%, root mean square, and two such errors add up to 3.75%.
    assert [float(n) for n in re.findall(r"([\d.]+)%", printed)] == pytest.approx([3.75] * 2, 0.1)
    assert len(re.findall(r"a100 +emulated", printed)) == 2
    assert len(re.findall(r"h100 +native", printed)) == 2


@pytest.mark.slow
@pytest.mark.driver
def test_the_nvfp4_block_matches_float64_and_its_products_are_native_on_b200():
    printed = run("nvfp4_block.py")
    assert float(re.search(r"([\d.]+)% of its values", printed)[1]) > 99
    assert (printed.count("b200 native"), printed.count("h100 emulated")) == (6, 7)


@pytest.mark.slow
@pytest.mark.driver
def test_smollm2_generates_and_a_second_run_compiles_nothing(tmp_path):
    first, second = (run("serve_smollm2.py", "4", DTYPE_BRIDGE_CACHE=str(tmp_path)) for _ in "12")
    assert "Paris" in first and first.count("native") == 8
    assert "\n0 kernels compiled" not in first and "\n0 kernels compiled" in second


@pytest.mark.slow
@pytest.mark.newest_torch
def test_smollm2_generates_and_trains_on_two_ranks():
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    printed = run(*launcher, "shard_smollm2.py", "4")
    whole, by_tensor_parallelism, by_fsdp = map(float, re.findall(r"([\d.]+) MB", printed))
    first_loss, *_, last_loss = map(float, re.findall(r"loss (.*)", printed))
    assert "134,515,008 parameters" in printed and "Paris" in printed
    assert by_fsdp < 0.51 * whole and by_tensor_parallelism < 0.75 * whole
    assert last_loss < first_loss - 0.1


@pytest.mark.slow
@pytest.mark.driver
def test_the_test_for_users_passes():
    python("import test_native_on_b200 as t; t.test_the_up_projection_is_native_on_b200()",
           cwd=ROOT / "examples")  # fmt: skip


def blocks(page):
    return re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "types",
        "formats",
        "schemes",
        pytest.param("graphs", marks=[DRIVER, pytest.mark.newest_torch]),
    ],
)
def test_the_generated_tables_are_current(page):
    regenerated = runpy.run_path(ROOT / "docs/generate.py")["regenerated"](page)
    assert (ROOT / f"docs/{page}.md").read_text() == regenerated, "Run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [heading.replace(" ", "-") for heading in headings], anchor


def test_the_reference_lists_every_public_name_and_argument():
    sections = (ROOT / "docs/api.md").read_text().split("\n## ")[1:-1]
    for module, reference in zip(
        (db, db.testing, db.models, db.training, db.checkpoints), sections, strict=True
    ):
        for name in module.__all__:
            assert re.search(rf"`{name}\b", reference), name
            if inspect.isfunction(function := inspect.unwrap(getattr(module, name))):
                listed = re.findall(r"\w+", re.search(rf"`{name}\(.*?\)`", reference)[0])
                assert set(inspect.signature(function).parameters) <= set(listed), name
