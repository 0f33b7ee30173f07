"""The default search method."""
