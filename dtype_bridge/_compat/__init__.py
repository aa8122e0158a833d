"""Every private or version-dependent name of a dependency. No other module may use one.

tests/test_compat.py looks each name up, and says which has gone when a release drops it.
"""
