"""Moves slices of tensors between one rank and the ranks that hold them."""
