"""The Ray runner: the same acting and learning, placed in processes."""
