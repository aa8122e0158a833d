"""Exports a converted model to ONNX, with its own codes and scales."""

from dtype_bridge.integrations.onnx.exporting import export

__all__ = ["export"]
