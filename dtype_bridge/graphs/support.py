"""Support: what `check` says that a GPU does with a graph."""

from typing import NamedTuple, Self


class _SupportTuple(NamedTuple):
    status: str  # "native", "emulated", "unsupported", or "unknown": only the real GPU can tell.
    engine: int | None  # The cuDNN engine whose kernel was built.
    reason: str


class Support(_SupportTuple):
    """What a GPU does with a graph. It unpacks as (status, engine, reason)."""

    route: str | None = None
    launches: int = 0  # The kernels launched at each call.
    staged_bytes: int = 0  # The bytes written at each call, besides the outputs.

    def __new__(
        cls,
        status: str,
        engine: int | None,
        reason: str,
        route: str | None = None,
        launches: int = 0,
        staged_bytes: int = 0,
    ) -> Self:
        support = super().__new__(cls, status, engine, reason)
        # These are attributes outside the tuple, so that it still unpacks as three.
        vars(support).update(route=route, launches=launches, staged_bytes=staged_bytes)
        return support

    def _asdict(self) -> dict[str, object]:
        return super()._asdict() | vars(self)

    def __repr__(self) -> str:
        fields = [f"{name}={value!r}" for name, value in self._asdict().items()]
        return f"Support({', '.join(fields)})"
