"""Latency of the API routes, console pages and CLI commands on a large database."""
