"""Test score against backend usage for each method and dataset, measured through the API."""
