"""Steps that need no state and no index."""
