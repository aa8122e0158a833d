"""The ways to run a problem. Running, `check` and `autotune` all read this one list."""

from dtype_bridge.graphs.routes import cpu, torch
from dtype_bridge.graphs.routes.cudnn import route as cudnn
from dtype_bridge.graphs.routes.route import Route
from dtype_bridge.graphs.routes.triton import route as triton

# Of two offers that rank alike, the earlier route's is taken. torch's needs no compile.
ROUTES: list[Route] = [torch, cpu, triton, cudnn]
