"""Trained models of the world: scoring and drawing them, and playing in one."""
