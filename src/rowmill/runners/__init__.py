"""Where pure work runs."""
