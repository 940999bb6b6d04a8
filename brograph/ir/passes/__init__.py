"""The passes, a file for each. `pipeline` has their order."""
