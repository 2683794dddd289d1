"""One-hot against ordinal grade conditioning."""
