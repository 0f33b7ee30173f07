"""Generates demonstrations and instructions with the writer model."""
