"""Text normalization, tokenization and pattern matching."""
