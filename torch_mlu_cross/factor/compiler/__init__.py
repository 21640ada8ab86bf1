"""Turns a torch function into scalar expressions, their derivatives, and machine code.

`programs` is the way in. It keeps what `tracing` makes of a function for as long as `captures` finds
that nothing around the function has changed. `derivatives` adds to a program's `expressions`, and a
`kernel` is some of those in a loop, which `emit` writes for LLVM and `machine` compiles and caches.
"""
