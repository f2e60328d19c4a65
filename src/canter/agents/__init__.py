"""Methods, one to a file."""
