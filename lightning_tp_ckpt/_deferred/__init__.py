"""Tensors whose values are described, and only computed when they are needed."""
