"""The package's version, where its lowest parts can import it."""

__version__ = "0.1.0"
