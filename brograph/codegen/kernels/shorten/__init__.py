"""The kernel that makes the right side of a product in 16-bit integers."""
