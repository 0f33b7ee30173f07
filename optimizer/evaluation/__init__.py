"""Scores prompt blocks on evaluation cases."""
