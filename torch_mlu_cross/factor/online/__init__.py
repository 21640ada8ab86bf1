"""Estimation as measurements arrive. docs/online-method.md describes the method.

`smoother` is the way in. Its `mirror` follows the graph and its `window`, and `engine` drives the
compiled code, which works on the records of `state`.
"""
