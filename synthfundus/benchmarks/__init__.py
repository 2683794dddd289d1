"""Experiments built from training, generation and evaluation. Each one resumes."""
