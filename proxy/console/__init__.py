"""The console: pages rendered on the server from the services that the API also calls."""
