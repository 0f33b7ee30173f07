"""The HTTP client that the relay and the optimizer use for model servers."""
