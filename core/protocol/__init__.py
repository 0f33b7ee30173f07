"""Parsing and encoding of the OpenAI protocol."""
