"""GEPA: a writer reads failures and revises the block's instruction."""
