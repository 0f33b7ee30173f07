"""Parses uploaded label files. A file with any invalid row is rejected as a whole."""
