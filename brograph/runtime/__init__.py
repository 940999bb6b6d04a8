"""Loads and runs compiled code. Never imports the code generator."""
