"""GPTQ beside rounding to nearest, and how much KL divergence `models.fit` removes."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from texts import GPT2, SMOL, divergence, loaded, perplexity, windows
from timing import print_table

from dtype_bridge import models


def rounded(name: str, scheme: str) -> Iterator[list[str]]:
    original = loaded(name)
    test, other = windows(name, "test"), windows(name, "other")
    methods: dict[str, dict[str, Any]] = {
        '`"search"`': {"scale_rule": "search"},
        "`batches=`": {"batches": windows(name, "calibration")},
    }
    for method, options in methods.items():
        model = models.convert(copy.deepcopy(original), scheme, **options)
        kls = [f"{divergence(original, model, text):.3f}" for text in (test, other)]
        yield [
            name.split("/")[1].split("-")[0],
            scheme,
            method,
            f"{perplexity(model, test):.2f}",
            *kls,
        ]


def fitted(name: str) -> Iterator[list[str]]:
    """Yields rows for `models.fit`, whose budget is a quarter of the way from nvfp4 to fp8_row."""
    wide = loaded(name)
    small, large = (models.plan(wide, scheme) for scheme in ("nvfp4", "fp8_row"))
    budget = small.nbytes + (large.nbytes - small.nbytes) / 4
    plans = [small, models.fit(wide, windows(name, "calibration")[::8], budget), large]
    converted = [models.convert(copy.deepcopy(wide), plan) for plan in plans]
    for kind in ("test", "other"):
        worst, ours, best = kls = [divergence(wide, m, windows(name, kind)) for m in converted]
        won = f"{(worst - ours) / (worst - best):.0%}"
        yield [name.split("/")[1].split("-")[0], kind, *[f"{kl:.3f}" for kl in kls], won]


if __name__ == "__main__":
    trials = itertools.product((SMOL, GPT2), ("nvfp4", "mxfp4"))
    headings = ["Model", "Scheme", "Rounding", "Perplexity", "KL, same kind", "KL, other"]
    print_table(headings, (cells for trial in trials for cells in rounded(*trial)))
    headings = ["Model", "Text", "KL in nvfp4", "KL of the fit", "KL in fp8_row", "Won back"]
    print_table(headings, (cells for name in (SMOL, GPT2) for cells in fitted(name)))
