"""Small pure functions that methods are built from."""
