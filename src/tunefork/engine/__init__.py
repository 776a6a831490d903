"""The engine: token ids in, events out; and the Python API over that."""
