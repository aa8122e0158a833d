"""What the benchmarks share: the clock, and a Markdown table."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Work = Callable[[], object]


def race(*works: Work, rounds: int = 7, warm: int = 3, wait: Work = lambda: None) -> list[float]:
    """Returns each work's seconds per call: the median of rounds in which they take turns."""

    def timed(work: Work, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    for work in works:
        for _ in range(warm):
            work()
    calls = [max(1, int(0.05 / timed(work, 1))) for work in works]
    times = [list(map(timed, works, calls)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def on_one_thread() -> str:
    """Also holds our kernels to AVX2 if torch's are. Returns the instruction set's name."""
    import torch

    from dtype_bridge.tensors.kernels import cpu

    torch.set_num_threads(1)
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        cpu.instruction_set = "avx2"
    return cpu.instruction_set


def decibels(exact: Any, found: Any) -> str:
    return f"{20 * (exact.norm() / (exact - found).norm()).log10():.1f} dB"


def in_new_process(code: str, python: str = sys.executable) -> list[float]:
    """Runs the code in a new process, and returns the numbers on the last line that it prints."""
    done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def duration(seconds: float) -> str:
    units = (1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")
    size, name = next(unit for unit in units if seconds >= unit[0])
    return f"{seconds / (size or 1e-9):.3g} {name}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
