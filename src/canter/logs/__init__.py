"""Logged data: reading it from files, fitting it to a task, and recording it."""
