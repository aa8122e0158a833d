"""Every private or version-dependent name of a dependency. No other module may use one.

The tests in tests/_compat/ look each name up, and say which has gone when a release drops it.
"""
