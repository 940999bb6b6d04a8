"""How quantised matrices are encoded and stored."""
