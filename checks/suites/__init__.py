"""Suites and golden files: describing cases, making them and checking them by the thousand."""
