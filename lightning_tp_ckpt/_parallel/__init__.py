"""Makes a sharded model train as it does on one device. Nothing here knows of files."""
