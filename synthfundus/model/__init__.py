"""Trained models: checkpoints, image generation, editing and super-resolution."""
