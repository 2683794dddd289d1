"""Process-level utilities for every layer: errors, devices, seeding, logging and ranks."""
