"""Boxes, and which boxes of a tensor each rank holds."""
