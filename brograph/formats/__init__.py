"""The files that hold weights and programs."""
