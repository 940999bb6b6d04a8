"""The graph: dtypes, symbolic lengths, nodes, primitives and passes. Imports nothing else of brograph."""
