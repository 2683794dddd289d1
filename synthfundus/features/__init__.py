"""Image features from a network that is independent of the generator and its filters."""
