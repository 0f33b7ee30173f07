"""The console's pages and form handlers. Each parses a request, calls a service and responds."""
