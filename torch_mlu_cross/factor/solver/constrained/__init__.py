"""The descent of a problem with hard constraints: sequential quadratic programming, compiled.

`descent.py` runs it in a `workspace.py`, and `services.py` serves it from Python. `rows.py` and
`conflicts.py` relate its rows to the user's constraints. The rest is compiled: `loop.py` names the
steps, and they all work on the structs of `work.py`.
"""
