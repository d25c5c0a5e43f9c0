"""Loads and saves models and optimizers: what goes where, and whether it fits."""
