"""What canter reads from disk and writes to it."""
