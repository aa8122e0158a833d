"""The range of a tensor's values, in a form that adds up across batches and ranks."""

import math
from collections import Counter

import torch
from torch import Tensor

from dtype_bridge.models.plans.entries import Range


class ValueRange:
    """The extremes and, for a percentile, a histogram over the top 16 bits of each float32."""

    def __init__(self, percentile: float | None = None) -> None:
        self.percentile = percentile
        self.low = math.inf
        self.high = -math.inf
        self.counts: Counter[int] = Counter()  # How many values had each pattern of top 16 bits.

    def _widen(self, low: float, high: float) -> None:
        self.low = min(self.low, low)
        self.high = max(self.high, high)

    def _clamped(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def observe(self, x: Tensor) -> None:
        """Widens the range to cover `x`, and counts its values if there is a percentile.

        A NaN makes the range infinite.
        """
        if x.numel() == 0:
            return
        low, high = map(float, torch.aminmax(x))
        if math.isnan(low):
            self._widen(-math.inf, math.inf)
        else:
            self._widen(low, high)
        if self.percentile is not None:
            bits = x.float().reshape(-1).view(torch.int32)
            # A value's bin is its sign, its exponent and its first 7 mantissa bits: 0x3F80 for 1.0.
            counts = torch.bincount((bits >> 16) & 0xFFFF)  # The mask undoes the sign's extension.
            bins = counts.nonzero()[:, 0]
            self.counts.update(dict(zip(bins.tolist(), counts[bins].tolist(), strict=True)))

    def merge(self, other: "ValueRange") -> None:
        self._widen(other.low, other.high)
        self.counts.update(other.counts)

    @property
    def is_finite(self) -> bool:
        """Whether float32 holds both extremes. That is also so if nothing was observed."""
        return max(-self.low, self.high) <= torch.finfo(torch.float32).max

    def _sorted_histogram(self) -> tuple[Tensor, Tensor]:
        """Returns the outer edge of each bin in rising order, and the running count of values."""
        bins = torch.tensor(list(self.counts), device="cpu")
        counts = torch.tensor(list(self.counts.values()), device="cpu")
        # A bin is the top 16 bits of a float32. Setting the low 16 gives its largest magnitude.
        outer_edge_bits = ((bins << 16) | 0xFFFF).int()
        edges, order = outer_edge_bits.view(torch.float32).sort()
        return edges, counts[order].cumsum(0)

    def range(self) -> Range:
        """Returns the range to quantize with.

        A percentile clips each tail, at the outer edge of a bin 0.8% wide. With nothing observed,
        the range is (0, 0).
        """
        if self.low > self.high:  # They are still inf and -inf, so nothing was observed.
            return 0.0, 0.0
        if self.percentile is None:
            return self.low, self.high
        edges, cumulative = self._sorted_histogram()

        def nth_smallest(n: int) -> float:
            """Returns the outer edge of the bin with the n-th smallest value, counting from 0."""
            bins_before = int((cumulative <= n).sum())
            return float(edges[bins_before])

        total = int(cumulative[-1])
        tail = math.floor(total * (100 - self.percentile) / 100)  # The values cut off at each end.
        low = nth_smallest(tail)
        high = nth_smallest(total - tail - 1)
        return self._clamped(low), self._clamped(high)
