"""The HTTP server: the relay, the management API, authentication and metrics."""
