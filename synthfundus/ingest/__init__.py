"""Ingestion: from raw photographs, label tables and masks to prepared data."""
