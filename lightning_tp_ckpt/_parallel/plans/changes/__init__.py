"""Notices when a block may run code that the check has not seen."""
