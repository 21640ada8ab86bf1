"""The entry for tools that expect one. All metadata is in pyproject.toml."""

from setuptools import setup

setup()
