"""Types, spaces, protocols and errors. Importing this package does not import JAX."""
