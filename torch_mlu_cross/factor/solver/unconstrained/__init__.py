"""The descent of a problem without hard constraints, as compiled code.

`descent.py` sets it up and reads its outcome, and `elimination.py` serves it from Python. The rest is
compiled: `loop.py` names the steps, and they all work on the structs of `work.py`. The constrained
loop extends those structs, and shares the helpers that work on one part or on the whole point.
"""
