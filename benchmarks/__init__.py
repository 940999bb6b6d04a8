"""Paired benchmarks of brograph against its peers: `python -m benchmarks --help`. To add a row, see `rows`."""
