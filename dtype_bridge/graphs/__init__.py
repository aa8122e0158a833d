"""The operators. A call goes one way: operator, problem, cache, route, run."""
