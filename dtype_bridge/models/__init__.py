"""Plan, calibrate and convert an nn.Module."""

from dtype_bridge.models import old_names as _old_names
from dtype_bridge.models.calibration.budget import fit
from dtype_bridge.models.calibration.comparison import compare
from dtype_bridge.models.calibration.static_scales import calibrate
from dtype_bridge.models.conversion import convert, restore
from dtype_bridge.models.fusion import fuse
from dtype_bridge.models.layers.kinds import register_layer
from dtype_bridge.models.layers.weight_access import quantized_weight
from dtype_bridge.models.plans.plan import Plan, plan
from dtype_bridge.models.static.replay import PathError

__all__ = [
    "PathError",
    "Plan",
    "calibrate",
    "compare",
    "convert",
    "fit",
    "fuse",
    "plan",
    "quantized_weight",
    "register_layer",
    "restore",
]

_old_names.register()
