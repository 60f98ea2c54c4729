"""The checking verbs as assertions, for test suites."""

from typing import Any

from ..checks.report import Report


def assert_close(actual: Any, expected: Any, **keywords: Any) -> Report:
    """`compare`, raising AssertionError with the report unless it passed."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    from .comparing import compare

    return _passed(compare(actual, expected, **keywords))


def assert_valid(op: str, /, *inputs: Any, **keywords: Any) -> Report:
    """`validate`, raising AssertionError with the report unless it passed.

    It needs `actual` or `backend`, since a test that forgot its output would check ours and pass.
    """
    __tracebackhide__ = True
    from .validating import validate

    if "actual" not in keywords and not keywords.get("backend"):
        raise TypeError("assert_valid needs your output, as actual=...")
    return _passed(validate(op, *inputs, **keywords))


def _passed(report: Report) -> Report:
    __tracebackhide__ = True
    if not report:
        raise AssertionError(str(report))
    return report
