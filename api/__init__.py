"""Run tensor operators exactly, and check other implementations against them."""

__version__ = "0.1.0"
