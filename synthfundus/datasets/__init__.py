"""Prepared data sets, image sources and their training splits."""
