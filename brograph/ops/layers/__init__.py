"""The ops that neural networks of many kinds are made of."""
