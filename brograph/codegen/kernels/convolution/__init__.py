"""The convolutions that are not one product: depthwise, and the two ends of Winograd's."""
