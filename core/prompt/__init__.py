"""Prompt blocks, their components, and how they are added to a request."""
