"""The ways to run a problem."""

from dtype_bridge.graphs.routes import torch
from dtype_bridge.graphs.routes.cpu import candidates as cpu
from dtype_bridge.graphs.routes.cudnn import candidates as cudnn
from dtype_bridge.graphs.routes.triton import candidates as triton
from dtype_bridge.graphs.runtime.route import ROUTES

# Of two candidates that rank alike, the earlier route's is taken. torch's needs no compile.
ROUTES.extend([torch, cpu, triton, cudnn])
