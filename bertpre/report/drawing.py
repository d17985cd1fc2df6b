"""Draws a chart as SVG. Titles and legends are left to the page, whose fonts know every script."""

import base64
import io
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from bertpre.report.curves import Chart

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bertpre",
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.labelcolor": "#4b5563",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}


class Drawn(NamedTuple):
    chart: Chart
    data_uri: str


def draw(chart: Chart) -> Drawn:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.6, 2.4))
        axes = figure.add_axes((0.17, 0.2, 0.78, 0.76))
        for line in chart.lines:
            if line.style == "level":
                axes.axhline(line.y[0], color=line.colour, linestyle="--", linewidth=1)
            else:
                has_dots = (line.style == "dots" and len(line.x) < 50) or len(line.x) == 1
                marker = "o" if has_dots else ""
                axes.plot(line.x, line.y, color=line.colour, marker=marker, markersize=3.5)
        axes.set_xlim(left=0)
        axes.set_xlabel(chart.x_label)
        if chart.from_zero:
            axes.set_ylim(0, 1.1 * max(chart.lines[0].y) or 1)
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if chart.is_fraction:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        else:  # 20k, but 0.002 and not 2m
            is_large = axes.get_ylim()[1] >= 1000
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_large else "{x:.4g}")
        axes.grid(axis="y", color="#eceef1")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Drawn(chart, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())
