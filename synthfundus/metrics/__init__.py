"""Evaluation metrics as pure functions of arrays. No I/O."""
