"""Measures the tests with a random sample of cosmic-ray's mutants. `.ci/mutants` runs this.

Each mutant is put into a copy of the repository, and only its file's own tests run. It is killed if
a test fails that passes without it. One that stops its file from loading is not counted.
"""

import argparse
import collections
import contextlib
import difflib
import enum
import gc
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import parso
import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes
from cosmic_ray.mutating import mutate_code
from parso.tree import NodeOrLeaf

SECONDS_ALLOWED = 300  # No file's tests take half as long, so a mutant that does is in a loop.
COPIED = "dtype_bridge", "tests", "docs", "examples"
# Each run is forked from a process that has imported these, which saves it seconds. None may
# start CUDA's driver, as transformers' models do: a forked process would crash in it.
PRELOADED = [
    "cosmic_ray.mutating",
    "hypothesis",
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "transformers",
    "triton",
]
NOT_COLLECTED = pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR
PROCESSES = multiprocessing.get_context("forkserver")


class Outcome(enum.StrEnum):
    KILLED = "killed"
    TIMED_OUT = "timed out"
    SURVIVED = "survived"
    UNTESTED = "has no test file"
    DOES_NOT_LOAD = "does not load"
    TESTS_FAIL_ANYWAY = "has tests that fail without it"


class Mutant(NamedTuple):
    path: Path
    line: int
    code: str  # Of the whole file.

    def changed_lines(self) -> list[str]:
        original = self.path.read_text().splitlines()
        difference = difflib.unified_diff(original, self.code.splitlines(), n=0, lineterm="")
        return list(difference)[3:]  # After the headers.


def is_in_annotation(node: NodeOrLeaf) -> bool:
    while node.parent is not None:
        follows = node.get_previous_sibling()
        if follows == "->" or (follows == ":" and node.parent.type in ("tfpdef", "annassign")):
            return True
        node = node.parent
    return False


def random_mutants(files: list[Path], seed: int) -> Iterator[Mutant]:
    """Yields mutants without end. It draws a node and an operator until the one suits the other."""
    generator = random.Random(seed)
    classes = [plugins.get_operator(name) for name in sorted(plugins.operator_names())]
    operators = [cls() for cls in classes if not cls.arguments()]
    nodes_by_file = {path: list(ast_nodes(parso.parse(path.read_text()))) for path in files}
    places = [(path, index) for path, nodes in nodes_by_file.items() for index in range(len(nodes))]
    while True:
        path, index = generator.choice(places)
        operator = generator.choice(operators)
        nodes = nodes_by_file[path]
        positions = list(operator.mutation_positions(nodes[index]))
        if not positions or is_in_annotation(nodes[index]):
            continue
        earlier = sum(len(list(operator.mutation_positions(node))) for node in nodes[:index])
        chosen = generator.randrange(len(positions))
        (line, _), _ = positions[chosen]
        yield Mutant(path, line, mutate_code(path.read_text(), operator, earlier + chosen))


class QuickTestsFirst:
    """A pytest plugin. Most mutants then die before a slow test starts."""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: item.get_closest_marker("slow") is not None)


def run_pytest(folder: Path, arguments: list[str]) -> None:
    os.setsid()  # So that any processes of its own can be stopped with it.
    gc.freeze()  # Collecting would copy every page of the preloaded libraries.
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    exit_code = pytest.main(["--exitfirst", "--tb=no", *arguments], plugins=[QuickTestsFirst()])
    os._exit(exit_code)  # An ordinary exit would wait for the workers that the tests keep.


def exit_code_of(folder: Path, *arguments: str) -> int | None:
    """Returns None if the tests do not end in time."""
    process = PROCESSES.Process(target=run_pytest, args=(folder, list(arguments)))
    process.start()
    process.join(SECONDS_ALLOWED)
    exit_code = process.exitcode
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return exit_code


def copy_repository(folder: Path, built: Path) -> None:
    for name in COPIED:
        shutil.copytree(name, folder / name)
    shutil.copy("pyproject.toml", folder)
    shutil.copytree(built / "include", folder / "dtype_bridge/include", dirs_exist_ok=True)
    for extension in built.glob("_C*.so"):
        shutil.copy(extension, folder / "dtype_bridge")


def outcome_of(mutant: Mutant, built: Path) -> Outcome:
    own_tests = Path("tests", *mutant.path.parts[1:-1], f"test_{mutant.path.name}")
    if not own_tests.exists():
        return Outcome.UNTESTED
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_repository(folder, built)
        (folder / mutant.path).write_text(mutant.code)
        exit_code = exit_code_of(folder, str(own_tests))
        if exit_code is None:
            return Outcome.TIMED_OUT
        if exit_code == pytest.ExitCode.OK:
            return Outcome.SURVIVED
        shutil.copy2(mutant.path, folder / mutant.path)
        if exit_code_of(folder, "--last-failed", str(own_tests)) != pytest.ExitCode.OK:
            return Outcome.TESTS_FAIL_ANYWAY
    return Outcome.DOES_NOT_LOAD if exit_code in NOT_COLLECTED else Outcome.KILLED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", default=[Path("dtype_bridge")])
    parser.add_argument("--built", type=Path, required=True, help="The extension's folder.")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = set()
    for path in options.paths:
        files.update(path.rglob("*.py") if path.is_dir() else [path])

    PROCESSES.set_forkserver_preload(PRELOADED)
    mutants = random_mutants(sorted(files), options.seed)
    totals: collections.Counter[Outcome] = collections.Counter()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        while missing := options.count - totals.total() + totals[Outcome.DOES_NOT_LOAD]:
            sample = [next(mutants) for _ in range(missing)]
            outcomes = threads.map(lambda mutant: outcome_of(mutant, options.built), sample)
            for mutant, outcome in zip(sample, outcomes, strict=True):
                totals[outcome] += 1
                print(f"{mutant.path}:{mutant.line} {outcome}", flush=True)
                if outcome != Outcome.KILLED:
                    print(*mutant.changed_lines(), sep="\n", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in totals.most_common()))


if __name__ == "__main__":
    main()
