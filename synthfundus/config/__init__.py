"""The recipe schema, its validation, and overrides of its keys."""
