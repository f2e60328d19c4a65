"""Runners join a method to environments. They know no method by name."""
