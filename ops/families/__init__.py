"""The operators, one module to a family."""
