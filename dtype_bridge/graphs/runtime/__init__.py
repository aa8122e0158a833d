"""From a call to its kernel: problems, the choice of a route, the caches and the first-use check."""
