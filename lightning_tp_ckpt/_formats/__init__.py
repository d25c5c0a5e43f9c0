"""Checkpoint formats: how each is indexed, read by range and written. Nothing here knows of ranks."""
