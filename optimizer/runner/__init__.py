"""Executes one run, from claiming it to saving its result."""
