"""A report as text: one line for a pass, and for a failure the cause before the numbers."""

import textwrap
from collections.abc import Iterator, Sequence

from ..compare.results import Results, TensorReport, element_text, histogram, is_parameter
from ..compare.statistics import Element
from ..wording import count, listed, percent, safe, size, table

_DETAILED = 3  # failures in a dump that are shown in full, and as many jumps
_NAMED = 12  # of the things that were left out for one reason
_LONG = 24  # tensors, beyond which a report leads with a summary
_WIDTH = 100
_LABEL = 16
_INHERITABLE = {"border", "tail", "slice", "nonfinite", "precision", "scale"}
VERDICTS = {"passed": "PASS", "failed": "FAIL"} | {
    status: status.upper() for status in ("inconclusive", "incomplete", "unchecked")
}
_COLOURS = {"passed": "1;32", "failed": "1;31", "finding": "1;36"}
_YELLOW = "1;33"


def render(report: Results, colour: bool = False) -> str:
    tensors = report.tensors
    if len(tensors) == 1:
        separator = ". " if report.passed else "\n"
        return separator.join([describe(tensors[0], colour), *_omissions(report)])
    word = verdict(report.status, colour)
    if report.passed:
        return f"{word} {summary(report)}"
    failures = [tensor for tensor in tensors if not tensor.passed]
    lead = [_lead(report, colour)] if len(tensors) > _LONG else []
    if lead and report.is_brief:
        return lead[0]
    chosen = failures[:_DETAILED] + [t for t in failures[_DETAILED:] if t.jump][:_DETAILED]
    details = [describe(tensor, colour) for tensor in chosen if tensor.tally or tensor.findings]
    overview = _overview(tensors, colour) + ("" if details else f"\n{_rules(tensors)}".rstrip())
    return "\n\n".join([*lead, overview, *details, f"{word} {summary(report)}"])


def _lead(report: Results, colour: bool) -> str:
    """A long dump on one screen: the first jumps, or else failures, and the tensors beside them."""
    tensors = report.tensors
    failures = [n for n, tensor in enumerate(tensors) if not tensor.passed]
    jumps = [n for n in failures if tensors[n].jump][:_DETAILED]
    near = {*failures[:_DETAILED], *(n + step for n in jumps for step in (-1, 0, 1))}
    shown = sorted(near & {*range(len(tensors))} | {len(tensors) - 1})
    parts = [f"{verdict(report.status, colour)} {summary(report)}"]
    parts += [describe(tensors[n], colour, brief=True) for n in jumps or failures[:1]]
    if not jumps and report.is_ordered and tensors[failures[0]].row_error:
        parts[1] = "The error jumps nowhere. For a port, see --baseline and --rel-l2.\n" + parts[1]
    more = f"--all lists the other {count(len(tensors) - len(shown), 'tensor')}, with details"
    parts.append(_overview(tensors, colour, shown) + (f"\n{more}" if report.is_brief else ""))
    return "\n\n".join(parts)


def summary(report: Results) -> str:
    """A whole dump in a line."""
    return ". ".join([_compared(report).removesuffix("."), *_omissions(report)])


def _omissions(report: Results) -> Iterator[str]:
    for reason in dict.fromkeys(item.reason for item in report.left_out):
        names = [item.name for item in report.left_out if item.reason == reason]
        more = " (see --json)" if len(names) > _NAMED else ""
        yield f"{len(names):,} left out ({reason}): {listed(names, _NAMED)}{more}"


def _compared(report: Results) -> str:
    tensors = report.tensors
    total = count(len(tensors), "tensor")
    if not report.passed:
        text = f"{len(tensors) - report.counts['passed']:,} of {total}"
        if not any(tensor.rule or tensor.status == "inconclusive" for tensor in tensors):
            return f"{text}; no names match: use --rename, or pick one tensor as FILE:NAME"
        if jumps := [tensor.name for tensor in tensors if tensor.jump]:
            text += f"; the error jumps at {listed(jumps, _DETAILED)}"
        has_computed = any(t.statistics and not is_parameter(t.name) for t in tensors)
        if has_computed and not report.is_ordered:
            text += "; their order is unknown, so only numbered layers can show a jump (--order)"
        return text
    worst = max(tensor.tally.max_abs_error for tensor in tensors if tensor.tally)
    elements = count(sum(tensor.elements for tensor in tensors), "element")
    text = f"{total}, {elements}, max error {size(worst)}; {_rules(tensors)}"
    if noted := [tensor for tensor in tensors if tensor.notes]:
        text += f". {safe(noted[0].name)}: {' '.join(noted[0].notes)}"
        if len(noted) > 1:
            text += f" (--json has notes on {len(noted) - 1:,} more.)"
    return text


def _rules(tensors: list[TensorReport]) -> str:
    rules = list(dict.fromkeys(tensor.rule for tensor in tensors if tensor.rule))
    return f"{'rules' if len(rules) > 1 else 'rule'}: {'; '.join(rules)}" if rules else ""


def headline(tensor: TensorReport) -> str:
    """What happened to one tensor, in a phrase."""
    if tensor.problem or tensor.tally is None:
        return safe(tensor.problem or "")
    tally = tensor.tally
    parts = [count(tensor.elements, "element")]
    if tally.mismatches:
        share = percent(tally.mismatches / tensor.elements)
        verb = "differs" if tally.mismatches == 1 else "differ"
        parts = [f"{tally.mismatches:,} of {parts[0]} ({share}) {verb}"]
    if tensor.passed:
        parts.append(f"max error {size(tally.max_abs_error)}")
        if tensor.derived:
            parts.append(f"{percent(tally.bound_used)} of the bound used")
    if tally.nans or tally.infinities:
        parts.append(f"{tally.nans:,} NaN and {tally.infinities:,} infinite on both sides")
    return ", ".join(parts)


def describe(tensor: TensorReport, colour: bool = False, brief: bool = False) -> str:
    """One tensor: a line if it passed, or else all that is known, or if `brief` just the cause."""
    first = f"{verdict(tensor.status, colour)} {safe(tensor.name)}: {headline(tensor)}"
    if tensor.passed:
        return ". ".join([f"{first}; rule: {tensor.rule}", *tensor.notes])
    lines = [first]
    for finding in tensor.findings:
        lines += labelled(finding.kind, finding.full_text, "finding" if colour else None)
    if brief:
        lines += labelled("rule", tensor.rule) if tensor.rule and not tensor.findings else []
        return "\n".join(lines)
    if tensor.findings:
        lines.append("")
    for label, text in facts(tensor):
        lines += labelled(label, text)
    if tensor.statistics:
        lines += labelled("errors", _bars(tensor))
    for note in tensor.notes:
        lines += labelled("note", note)
    return "\n".join(lines)


def facts(tensor: TensorReport) -> Iterator[tuple[str, str]]:
    """Labelled figures; a text of several lines is a table."""
    if tensor.expected and tensor.actual in (tensor.expected, tensor.expected._replace(quant=None)):
        yield "tensors", str(tensor.expected)
    else:
        yield "tensors", f"actual {tensor.actual or 'none'}, expected {tensor.expected or 'none'}"
    if tensor.rule:
        yield "rule", tensor.rule
    if tensor.derived and tensor.tally:
        used = tensor.tally.bound_used
        yield "bound", f"exceeded {used:.3g} times" if used > 1 else f"{percent(used)} used"
    if not (statistics := tensor.statistics):
        return
    worst = [[name, size(e.error), *_cells(e, tensor)] for name, e in statistics.worst.items()]
    if worst:
        yield "worst", table(worst)
    yield "first", table([_cells(element, tensor) for element in statistics.first])
    norms = statistics.norms
    if norms.error:
        yield (
            "overall",
            f"relative L2 error {norms.relative_l2:.3g}, cosine {norms.cosine:.6f}, "
            f"SNR {norms.snr_db + 0:.1f} dB",
        )
    if options := [f"--{name} {value}" for name, value in tensor.passing_tolerance.items()]:
        yield "would pass", " or ".join(options)
    elif tensor.tally and tensor.tally.misplaced:
        yield "would pass", "at no tolerance: a NaN or infinity is in the wrong place"


def _cells(element: Element, tensor: TensorReport) -> list[str]:
    assert tensor.actual and tensor.expected
    finer = min(tensor.actual.dtype, tensor.expected.dtype, key=lambda dtype: dtype.roundoff)
    return [
        f"at {list(element.at)}",
        f"actual {element_text(element.actual, finer)}",
        f"expected {element_text(element.expected, finer)}",
    ]


def error_rows(tensor: TensorReport) -> list[tuple[str, int]]:
    """The histogram of absolute errors as labelled counts, from zero up."""
    assert tensor.statistics and tensor.tally
    tally, whole = tensor.tally, isinstance(tensor.tally.max_abs_error, int)

    def label(low: float, high: float) -> str:
        if whole and high < 1e9:
            return f"{low:.0f} to {high - 1:.0f}" if high - 1 > low else f"{low:.0f}"
        return f"{low:.2g} to {high:.2g}"

    bars = [(label(bar.low, bar.high), bar.elements) for bar in histogram(tensor.statistics)]
    exact = tensor.elements - tally.misplaced - sum(elements for _, elements in bars)
    rows = [("0", exact), *bars]
    return [*rows, ("not finite", tally.misplaced)] if tally.misplaced else rows


def _bars(tensor: TensorReport) -> str:
    rows = error_rows(tensor)
    most = max(elements for _, elements in rows)
    digits = len(f"{most:,}")
    return table([[label, f"{n:>{digits},}", "#" * -(-40 * n // most)] for label, n in rows])


def remarks(tensors: list[TensorReport]) -> Iterator[str]:
    """For each tensor of a dump, the few words that say most about it."""
    jumped = False
    for tensor in tensors:
        words = [safe(tensor.problem or ", ".join(tensor.kinds))]
        may_inherit = {*tensor.kinds} <= _INHERITABLE and not is_parameter(tensor.name)
        if tensor.jump:
            words.insert(0, "<- the error jumps here")
        elif jumped and tensor.statistics and may_inherit:
            words.insert(0, "probably inherited")
        jumped |= tensor.jump
        yield "; ".join(filter(None, words))


def type_of(tensor: TensorReport) -> str:
    return str(tensor.spec._replace(quant=None)) if tensor.spec else ""


def _overview(tensors: list[TensorReport], colour: bool, shown: Sequence[int] = ()) -> str:
    rows = [["", "tensor", "type", "mismatches", "max error", "rel. L2", "by row", ""]]
    remarked = list(zip(tensors, remarks(tensors), strict=True))
    remarked = [remarked[n] for n in shown] or remarked
    for tensor, remark in remarked:
        figures = ["", "", "", ""]
        if tally := tensor.tally:
            share = f" ({percent(tally.mismatches / tensor.elements)})" if tally.mismatches else ""
            relative = size(tensor.relative_l2 or 0)
            figures = [f"{tally.mismatches:,}{share}", size(tally.max_abs_error), relative]
            trusted = "" if tensor.baseline_error is None else f" ({size(tensor.baseline_error)})"
            figures.append(size(tensor.row_error or 0) + trusted)
        rows.append([VERDICTS[tensor.status], safe(tensor.name), type_of(tensor), *figures, remark])
    header, *lines = table(rows).split("\n")
    painted = (
        verdict(tensor.status, colour) + line.removeprefix(VERDICTS[tensor.status])
        for (tensor, _), line in zip(remarked, lines, strict=True)
    )
    return "\n".join([header, *painted])


def labelled(label: str, text: str, style: str | None = None, wrap: bool = True) -> list[str]:
    lines = text.split("\n")
    if wrap and len(lines) == 1:
        lines = textwrap.wrap(text, _WIDTH - _LABEL - 2, break_on_hyphens=False)
    labels = [_painted(label.ljust(_LABEL), style), *[" " * _LABEL] * len(lines)]
    return [f"  {label}{line}" for label, line in zip(labels, lines, strict=False)]


def verdict(status: str, colour: bool) -> str:
    return _painted(VERDICTS[status], status if colour else None)


def _painted(text: str, style: str | None) -> str:
    return f"\x1b[{_COLOURS.get(style, _YELLOW)}m{text}\x1b[0m" if style else text
