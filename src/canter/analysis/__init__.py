"""Judging policies and environments."""
