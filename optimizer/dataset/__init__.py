"""Converts stored rows into evaluation cases and a task specification."""
