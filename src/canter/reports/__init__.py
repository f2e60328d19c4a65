"""A report on runs: one page, and its figures."""
