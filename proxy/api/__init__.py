"""The management routes. A handler parses the request, calls one service function and responds."""
