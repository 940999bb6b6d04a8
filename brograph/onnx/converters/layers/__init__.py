"""The converters of neural networks' layers."""
