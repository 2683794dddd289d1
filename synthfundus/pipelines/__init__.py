"""The in-memory API: a diffusers-style pipeline, and a torch dataset that streams from it."""
