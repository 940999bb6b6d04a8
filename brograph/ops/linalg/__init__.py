"""The ops of `brograph.linalg`."""
