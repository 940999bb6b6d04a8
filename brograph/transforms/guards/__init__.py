"""Finds the Python state that a trace depends on, and checks it before the trace is used again.

`following.py` chooses the frames to watch and `shadow.py` watches them. `reads.py` keeps what they read of the objects
that were there before, `places.py` has the kinds of thing that can be read, and `checks.py` compiles the result into
one quick function.
"""
