"""Built-in JAX environments, and batches of simulators on the host."""
