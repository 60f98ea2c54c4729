"""The operators: one declaration each, from which options, help, kernels and checks follow."""

from ..tensors.errors import unknown
from .declaration import OPERATORS, Job, Operator
from .families import binary, conversion, generation, linear, movement  # noqa: F401

__all__ = ["OPERATORS", "Job", "Operator", "find_operator"]


def find_operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise unknown("operator", name, OPERATORS)
    return OPERATORS[name]
