"""The commands that call a running server's management API."""
