"""Typed messages, one definition each. Validation, the client and the OpenAPI documents come from them.

What users send and see counts in credits; what services tell each other counts in micro-credits.
"""
