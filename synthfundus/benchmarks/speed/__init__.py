"""Sampling and training speed against stock diffusers."""
