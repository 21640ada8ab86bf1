"""The physical layer: single calls, their keys, cache and execution. It knows no dimensions."""
