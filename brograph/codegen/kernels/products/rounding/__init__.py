"""The rounding of floats to 16-bit integers, which products and attention share."""
