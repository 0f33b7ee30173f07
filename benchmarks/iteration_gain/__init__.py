"""Measures what a method's iterations add to its initial block."""
