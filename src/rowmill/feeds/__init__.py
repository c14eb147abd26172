"""Recurring feeds: the `changes` step, its versioned state and history, and `diff`."""
