"""Estimation as measurements arrive. docs/online.md describes the method."""
