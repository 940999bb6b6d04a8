"""A file for each kind of kernel: how a group is lowered to a spec, and what the spec gives its template."""
