"""Comparison, validation, explanations, suites, goldens and their reports."""
