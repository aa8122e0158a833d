"""Plan, calibrate and convert an nn.Module."""

from dtype_bridge.models.calibration import calibrate
from dtype_bridge.models.conversion import convert, restore
from dtype_bridge.models.kinds import register_layer
from dtype_bridge.models.planning import Plan, plan
from dtype_bridge.models.replay import PathError

__all__ = ["PathError", "Plan", "calibrate", "convert", "plan", "register_layer", "restore"]
