"""Fusing in compiled and exported graphs. Each pattern has a file."""

from dtype_bridge.models.fusion.passes import backend, fuse

__all__ = ["backend", "fuse"]
