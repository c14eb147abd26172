"""The nearest-neighbour join: `Reference` holds the points and their indexes, and `nearest` is the step."""
