"""The ways to run a problem. Running, `check` and `autotune` all read this one list."""

from dtype_bridge.graphs.routes import cpu, torch
from dtype_bridge.graphs.routes.cudnn import offers as cudnn
from dtype_bridge.graphs.routes.triton import offers as triton
from dtype_bridge.graphs.runtime.route import Route

# Of two offers that rank alike, the earlier route's is taken. torch's needs no compile.
ROUTES: list[Route] = [torch, cpu, triton, cudnn]
