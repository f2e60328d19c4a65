"""Searching for a method's best settings."""
