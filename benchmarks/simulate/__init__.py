"""Predicts the time of a program on more cores than this machine has."""
