"""Plain loop nests: maps, reductions, updates, running totals and rankings."""
