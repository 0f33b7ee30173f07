"""Model clients, with their budget, response cache and rate limiter."""
