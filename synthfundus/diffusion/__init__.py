"""Diffusion objectives, guidance and sampling, defined on callables instead of networks."""
