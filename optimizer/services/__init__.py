"""The operations that the API and the console call. Each owns its transaction."""
