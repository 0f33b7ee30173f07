"""Statistical tests, without I/O."""
