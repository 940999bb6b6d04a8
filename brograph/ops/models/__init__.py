"""Recipes for one kind of model."""
