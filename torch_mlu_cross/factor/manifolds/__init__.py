"""The sets that variables live in: the protocol, and a file for each manifold.

Components come first in every tensor here, so a point is (size, ...) and a step (tangent_size, ...).
"""
