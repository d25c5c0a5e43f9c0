"""The strategy, and what ties it into a Trainer."""
