"""A run's verdict and main curves, as a piece of HTML for a notebook's cell."""

from pathlib import Path

from bertpre.report import curves, page
from bertpre.report.drawing import draw
from bertpre.report.history import History
from bertpre.report.verdict import remarks


def summary(run: History, report: Path) -> str:
    """The curves of the step itself, such as the learning rate, are left to the report."""
    charts = [draw(chart) for chart in curves.charts_of(run) if not chart.from_zero]
    template = page._templates().get_template("summary.html")
    return template.render(run=run, remarks=remarks(run), charts=charts, report=report)
