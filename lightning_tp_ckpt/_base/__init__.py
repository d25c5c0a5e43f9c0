"""Helpers that know nothing of files, ranks or Lightning."""
