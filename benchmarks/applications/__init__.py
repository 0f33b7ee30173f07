"""Four sample applications, each measured from its first request to its first gate decision.

Each application module defines `sample_request(random, is_test)` and `is_correct(message, label)`.
"""
