"""Convolution, and the primitives that it is decomposed into."""
