"""`Program`: compiling ahead of time, calling, saving and loading."""
