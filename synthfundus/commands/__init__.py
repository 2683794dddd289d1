"""The public functions, one per module: resolve the inputs, run, and record the result."""
