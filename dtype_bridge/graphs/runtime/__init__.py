"""From a call to its kernel: problems, the choice of a route, caches, the first-use check."""
