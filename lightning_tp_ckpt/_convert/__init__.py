"""Other programs' names and layouts for the same weights."""
