"""Forwards inference requests to the backend. Every production request runs this code."""
