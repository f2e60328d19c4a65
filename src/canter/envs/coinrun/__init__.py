"""CoinRun (Cobbe et al. 2019) and its two variants, as pure JAX environments."""
