"""The public ops, a file for each family. Each checks its arguments and composes primitives."""
