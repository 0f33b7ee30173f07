"""Types and utilities shared by the relay and the optimizer."""
