"""A report as one self-contained web page."""

import base64
import html
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from string import Template

import numpy as np

from ...tensors.dtypes import Array
from ..compare.results import HeatMap, Results, TensorReport
from ..wording import percent, safe, size
from .chart import chart
from .model import ModelReport
from .text import VERDICTS, error_rows, facts, headline, remarks, summary, type_of

_TENSOR_HEADINGS = "#,result,tensor,type,mismatches,share,max error,rel. L2,remarks"
_NODE_HEADINGS = "#,result,node,operator,own error,accumulated,remarks"
_SECTIONS = 100  # tensors shown in full, beyond those that have findings
_RAMP = np.array([[254, 217, 118], [253, 141, 60], [227, 26, 28], [110, 0, 38]])
_NOT_FINITE = (30, 100, 230, 255)
Facts = Iterable[tuple[str, str]]


def page(report: Results, title: str) -> str:
    tensors = report.tensors
    failures = [n for n, tensor in enumerate(tensors) if not tensor.passed]
    jumps = [n for n, tensor in enumerate(tensors) if tensor.jump]
    shown = dict.fromkeys(
        [*jumps, *failures[:_SECTIONS], *(n for n in failures if tensors[n].findings)]
    )
    rows = []
    for n, (tensor, remark) in enumerate(zip(tensors, remarks(tensors), strict=True)):
        figures = [
            _figure(tensor.mismatches, "{:,}".format),
            _figure(tensor.mismatches / max(tensor.elements, 1), percent),
            _figure(tensor.tally.max_abs_error if tensor.tally else None),
            _figure(tensor.relative_l2),
        ]
        rows.append(
            _row(n, tensor.status, tensor.name, type_of(tensor), figures, remark, n in shown)
        )
    series = {"median row": [t.row_error for t in tensors]}
    if any(tensor.baseline_error is not None for tensor in tensors):
        series["baseline"] = [t.baseline_error for t in tensors]
    overview = chart([t.name for t in tensors], series, jumps) if report.is_ordered else ""
    sections = [_section(n, tensors[n].name, tensors[n]) for n in shown]
    return _page(title, report.status, summary(report), overview, _TENSOR_HEADINGS, rows, sections)


def model_page(report: ModelReport, title: str) -> str:
    nodes, rows = report.nodes, []
    sections: dict[int, str] = {}
    for n, node in enumerate(nodes):
        if node.tensor is not None and not node.tensor.passed and len(sections) < _SECTIONS:
            sections[n] = _section(n, f"{node.name} ({node.op})", node.tensor, node.facts)
        figures = [_figure(node.own_error), _figure(node.accumulated_error)]
        rows.append(_row(n, node.status, node.name, node.op, figures, node.remark, n in sections))
    series = {
        "accumulated error": [node.accumulated_error for node in nodes],
        "own error": [node.own_error for node in nodes],
    }
    guilty = [n for n, node in enumerate(nodes) if node.status == "failed"][:_SECTIONS]
    overview = chart([node.name for node in nodes], series, guilty) + _entries(report.facts())
    words = report.summary()
    return _page(title, report.status, words, overview, _NODE_HEADINGS, rows, sections.values())


def error_page(message: str) -> str:
    return _page("tensorop", "error", message)


def _page(
    title: str,
    status: str,
    words: str,
    overview: str = "",
    headings: str = "",
    rows: Sequence[str] = (),
    sections: Iterable[str] = (),
) -> str:
    """One section shows at a time: the one that a link led to, or else the first."""
    return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        title=_text(title),
        status=status,
        verdict=VERDICTS.get(status, "ERROR"),
        summary=_text(words),
        overview=overview,
        hidden="" if rows else " hidden",
        headings="".join(f"<th><button>{word}</button></th>" for word in headings.split(",")),
        rows="\n".join(rows),
        sections="\n".join(sections),
    )


def _text(value: object) -> str:
    return html.escape("\n".join(map(safe, str(value).split("\n"))))


def _figure(value: float | None, spell: Callable[[float], str] = size) -> str:
    key = json.dumps(-1 if value is None else value)  # as JavaScript spells numbers
    return f'<td data-key="{key}">{"" if value is None else spell(value)}</td>'


def _row(
    position: int, status: str, name: str, kind: str, figures: list[str], remark: str, linked: bool
) -> str:
    name = _text(safe(name))
    cells = [
        _figure(position + 1),
        f'<td class="{status}">{VERDICTS[status]}</td>',
        f'<td><a href="#t{position}">{name}</a></td>' if linked else f"<td>{name}</td>",
        f"<td>{_text(safe(kind))}</td>",
        *figures,
        f"<td>{_text(remark)}</td>",
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _entries(entries: Facts) -> str:
    items = (
        f"<dt>{label}</dt><dd>{f'<pre>{_text(text)}</pre>' if '  ' in text else _text(text)}</dd>"
        for label, text in entries
    )
    return f"<dl>{''.join(items)}</dl>"


def _section(position: int, name: str, tensor: TensorReport, more: Facts = ()) -> str:
    findings = "".join(
        f'<p class="finding"><b>{finding.kind}</b> {_text(finding.full_text)}</p>'
        for finding in tensor.findings
    )
    entries = _entries((*more, *facts(tensor), *(("note", note) for note in tensor.notes)))
    charts = [_heat_map(heat_map, tensor) for heat_map in tensor.heat_maps]
    charts += [_histogram(tensor)] if tensor.statistics else []
    return (
        f'<section id="t{position}"><h2>{_text(safe(name))} '
        f'<span class="faint">{_text(headline(tensor))}</span></h2>'
        f'{findings}<div class="charts">{"".join(charts)}</div>{entries}</section>'
    )


def _histogram(tensor: TensorReport) -> str:
    rows = error_rows(tensor)
    most = max(elements for _, elements in rows)
    bars = "".join(
        f"<tr><td>{label}</td><td>{n:,}</td>"
        f'<td><i style="width:{-(-100 * n // most)}%"></i></td></tr>'
        for label, n in rows
    )
    return (
        "<figure><figcaption>Elements by absolute error</figcaption>"
        f'<table class="histogram">{bars}</table></figure>'
    )


def _heat_map(heat_map: HeatMap, tensor: TensorReport) -> str:
    assert tensor.expected
    cells, shape = np.atleast_2d(heat_map.cells), tensor.expected.shape
    finite = np.isfinite(cells)
    top = float(cells.max(initial=0, where=finite))
    pixels = _colours(np.where(finite, cells, 0) / (top or 1))
    pixels[cells < 0], pixels[~finite] = 0, _NOT_FINITE
    rulers = "".join(
        f'<p class="ruler {side}"><span>0</span>axis {axis}<span>{shape[axis] - 1:,}</span></p>'
        for axis, side in zip(heat_map.axes[::-1], ("across", "down"), strict=False)
    )
    scale = _image(_colours(np.linspace(0, 1, 32)[None]), "colour scale")
    style = "map strip" if len(heat_map.axes) == 1 else "map"
    subject = "sampled mismatch" if heat_map.sampled else "mismatch"
    legend = "" if finite.all() else "<br>blue: NaN or infinity"
    return (
        f'<figure><figcaption class="scale">Worst {subject}<br>0 {scale} {size(top)}{legend}'
        f'</figcaption><div class="{style}">{_image(pixels, "map of the mismatches")}{rulers}</div>'
        "</figure>"
    )


def _colours(shares: Array) -> Array:
    """Opaque RGBA from light to dark."""
    stops = np.linspace(0, 1, len(_RAMP))
    channels = [np.interp(shares, stops, channel) for channel in _RAMP.T]
    return np.stack([*channels, np.full(shares.shape, 255)], axis=-1).astype(np.uint8)


def _image(pixels: Array, description: str) -> str:
    """RGBA pixels as an inline PNG."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
        + chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)))
        + chunk(b"IEND", b"")
    )
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
