"""Draws the benchmarks' charts as SVG."""

from collections.abc import Mapping, Sequence
from html import escape

_LABELS, _BARS, _LINE = 230, 380, 26


def bar_chart(title: str, values: Mapping[str, float], highlighted: str) -> str:
    """Return a bar chart. The bars whose labels begin with `highlighted` get the strong colour."""
    width, height = _LABELS + _BARS + 60, _LINE * (len(values) + 2)
    parts = []
    for line, (label, value) in enumerate(values.items(), 1):
        top, length = _LINE * line + 14, round(_BARS * value / max(values.values()))
        colour = "#0969da" if label.startswith(highlighted) else "#afb8c1"
        parts.append(f'<text x="{_LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{_LABELS}" y="{top}" width="{length}" height="19" fill="{colour}"/>')
        parts.append(f'<text x="{_LABELS + length + 6}" y="{top + 14}">{value:.1f}</text>')
    return _page(title, width, height, parts)


def line_chart(title: str, points: Sequence[tuple[float, float]], x_label: str) -> str:
    """Return a line chart whose y axis starts at 1, with every point labelled with its x and y."""
    (left, right, top, bottom), (widest, highest) = (40, 620, 56, 240), map(max, zip(*points, strict=True))
    places = [
        (round(left + (right - left) * x / widest), round(bottom - (bottom - top) * (y - 1) / (highest - 1 or 1)))
        for x, y in points
    ]
    parts = [f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#afb8c1"/>']
    parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}" fill="none" stroke="#0969da"/>')
    labels = [(left - 12, bottom + 4, "1"), ((left + right) // 2, bottom + 40, escape(x_label))]
    for (x, y), (amount, value) in zip(places, points, strict=True):
        parts.append(f'<circle cx="{x}" cy="{y}" r="3" fill="#0969da"/>')
        labels += [(x, y - 9, f"{value:.2f}"), (x, bottom + 18, f"{amount:,.0f}")]
    parts += [f'<text x="{x}" y="{y}" text-anchor="middle">{text}</text>' for x, y, text in labels]
    return _page(title, right + 40, bottom + 52, parts)


def _page(title: str, width: int, height: int, parts: list[str]) -> str:
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
    heading = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    heading.append(f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>')
    return "\n".join([opening + 'font-size="13" fill="#1f2328">', *heading, *parts, "</svg>\n"])
