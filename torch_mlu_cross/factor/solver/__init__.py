"""Descent to a minimum, and what follows from one. It knows no concrete factor.

Numbers that steer a descent are (graphs, parts) arrays: each connected part of each graph has its
own step length, damping and verdict.
"""
