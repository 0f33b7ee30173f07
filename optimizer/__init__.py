"""Searches for a better prompt block, validates it, and schedules that work."""
