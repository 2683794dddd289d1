"""Differentiable training objectives. No I/O."""
