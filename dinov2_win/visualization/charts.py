"""Line charts as inline SVG, so that a page needs no scripts and no network."""

import html

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 340, 170, 52, 22, 10
_POINTS = 300


def line_chart(title: str, points: list[tuple[float, float]]) -> str:
    """Long series are averaged down."""
    data = np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), _POINTS))])
    low, high = data.min(0), data.max(0)
    x, y = ((data - low) / np.where(high > low, high - low, 1)).T
    right, floor = _WIDTH - _MARGIN, _HEIGHT - _BOTTOM
    xy = list(zip(_LEFT + x * (right - _LEFT), floor - y * (floor - _MARGIN)))
    path = " ".join(f"{a:.1f},{b:.1f}" for a, b in xy)
    dots = "".join(f'<circle cx="{a:.1f}" cy="{b:.1f}" r="2.5"/>' for a, b in xy) if len(xy) <= 30 else ""
    labels = [
        (_LEFT - 5, _MARGIN + 4, "end", f"{high[1]:.4g}"),
        (_LEFT - 5, floor, "end", f"{low[1]:.4g}"),
        (_LEFT, _HEIGHT - 6, "start", f"{low[0]:.0f}"),
        (right, _HEIGHT - 6, "end", f"step {high[0]:.0f}"),
    ]
    text = "".join(f'<text x="{a}" y="{b}" text-anchor="{anchor}">{label}</text>' for a, b, anchor, label in labels)
    return (
        f"<figure><figcaption>{html.escape(title)}: {points[-1][1]:.4g}</figcaption>"
        f'<svg width="{_WIDTH}" height="{_HEIGHT}"><path d="M{_LEFT},{_MARGIN}V{floor}H{right}"/>'
        f'<polyline points="{path}"/>{dots}{text}</svg></figure>'
    )
