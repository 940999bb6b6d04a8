"""Finds the Python state that a trace depends on, and checks it before the trace is used again.

`following.py` watches the traced function run, `reads.py` keeps what it read of the objects that were there before it,
`places.py` has the kinds of thing that can be read, and `checks.py` compiles the result into one quick function.
"""
