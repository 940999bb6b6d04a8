"""Damages files that the project makes, and checks that each gives a right load or a refusal that names the cause.

From `tests/`, `python -m file_fuzz 0:20000` is a long run, and `python -m file_fuzz 17:18 --keep DIR` repeats a case.

A reader is a class made with a folder to work in. Its `damaged(random)` writes a file there and returns it, and its
`read(path)` raises `FormatError`, or returns if what it loaded is right.
"""
