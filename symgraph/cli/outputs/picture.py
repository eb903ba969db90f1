"""A map as PNG, SVG or PDF, through matplotlib."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from symgraph.cli.outputs.colours import GREY, SCALE, Colouring, anchors, printable, short, shown_axes
from symgraph.manifold.arrays import Array

# Text is drawn as it is written, and stays text that an editor can change.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
_MOST_AS_SHAPES = 20_000  # points; more are one image within an SVG or a PDF, which then opens quickly
_ROUNDS = 14
_SHADES = 64
_LEGEND_ROWS = 25
_DPI = 200


def write_pictures(paths: Sequence[Path], points: Array, colouring: Colouring | None, title: str) -> None:
    """Save the first two axes at each path, in the format that its suffix names."""
    if points.shape[1] > 2:
        title += f", axes 1 and 2 of {points.shape[1]}"
    with rc_context(_STYLE):
        figure = draw(shown_axes(points)[:, :2], colouring, printable(title))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for path in paths:
                figure.savefig(path, dpi=_DPI, bbox_inches=figure.get_tightbbox().padded(0.15))
    if any("Glyph" in str(warning.message) for warning in caught):
        warnings.warn("the picture's font lacks some letters; --html and --svg show them", stacklevel=1)


def draw(plane: Array, colouring: Colouring | None, title: str) -> Figure:
    figure = Figure(figsize=(8, 8), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), title=title, xticks=[], yticks=[])
    centre, radius = (plane.min(axis=0) + plane.max(axis=0)) / 2, 0.54 * np.ptp(plane, axis=0).max() or 1
    axes.set(xlim=(centre[0] - radius, centre[0] + radius), ylim=(centre[1] - radius, centre[1] + radius))
    if colouring is None:
        _draw_points(axes, plane, np.zeros(len(plane), int), ["C0"])
    elif colouring.groups is not None:
        _draw_points(axes, plane, colouring.groups, colouring.colours)
        _draw_legend(axes, colouring)
        with warnings.catch_warnings(action="ignore"):  # saving reports any missing letter
            _draw_names(axes, plane, colouring)
    elif colouring.values is not None:
        values = np.ma.masked_invalid(colouring.values)
        scale = Normalize(*((values.min(), values.max()) if values.count() else (0, 1)))
        shades = np.ma.filled(np.round(scale(values) * (_SHADES - 1)), _SHADES).astype(int)
        _draw_points(axes, plane, shades, [*map(to_hex, SCALE(np.linspace(0, 1, _SHADES))), GREY])
        bar = figure.add_axes((1.02, 0.2, 0.025, 0.6))
        figure.colorbar(ScalarMappable(scale, SCALE), bar, label=short(colouring.heading))
    return figure


def _draw_points(axes: Axes, plane: Array, groups: Array, colours: Sequence[str]) -> None:
    """Points are drawn in a shuffled order, so that no colour hides the others."""
    order = np.random.default_rng(0).permutation(len(plane))
    width = float(np.clip(200 / len(plane) ** 0.5, 0.5, 6))
    if len(plane) <= _MOST_AS_SHAPES:
        x, y = plane[order].T
        axes.scatter(x, y, c=to_rgba_array(colours)[groups[order]], s=width**2, linewidths=0)
        return
    # Markers of one colour draw many times faster, so the colours take turns. The turns get shorter,
    # since a long last turn would paint a crowded place in one colour.
    axes.set_rasterization_zorder(1)
    for rows in np.split(order, (len(order) * (1 - 0.7 ** np.arange(1, _ROUNDS))).astype(int)):
        for group in np.unique(groups[rows]):
            x, y = plane[rows[groups[rows] == group]].T
            style: Any = {"color": colours[group], "markersize": width, "markeredgewidth": 0, "zorder": 0}
            axes.add_line(Line2D(x, y, linestyle="", marker="o", in_layout=False, **style))


def _draw_legend(axes: Axes, colouring: Colouring) -> None:
    keys = [Line2D([], [], linestyle="", marker="o", color=colour) for colour in colouring.colours]
    axes.legend(
        keys,
        list(map(short, colouring.names)),
        title=short(colouring.heading),
        ncols=-(-len(keys) // _LEGEND_ROWS),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        handletextpad=0.1,
        columnspacing=0.8,
    )


def _draw_names(axes: Axes, plane: Array, colouring: Colouring) -> None:
    """Each name goes on its group, or as near above or below as the names before it allow."""
    taken: list[Bbox] = []
    for group, row in anchors(plane, colouring).items():
        edge = {"edgecolor": colouring.colours[group], "linewidth": 0.8}
        box = {"boxstyle": "round,pad=0.2", "facecolor": (1, 1, 1, 0.88), **edge}
        look: Any = {"ha": "center", "va": "center", "fontsize": 8, "bbox": box}
        name = short(colouring.names[group])
        text = axes.annotate(name, tuple(plane[row]), (0, 0), textcoords="offset points", **look)
        extent = text.get_window_extent().padded(6)
        right = max(axes.bbox.x0 - extent.x0, 0) + min(axes.bbox.x1 - extent.x1, 0)
        for step in sorted(range(-40, 41), key=abs):
            moved = extent.translated(right, up := step * extent.height / 2)
            if axes.bbox.y0 <= moved.y0 <= moved.y1 <= axes.bbox.y1 and not moved.count_overlaps(taken):
                break
        else:  # it is still in the legend
            text.remove()
            continue
        taken.append(moved)
        text.set_position((right * 72 / _DPI, up * 72 / _DPI))
        if abs(step) > 1:
            ends = axes.transData.inverted().transform(
                axes.transData.transform(plane[row]) + [[0, 0], [0, up]]
            )
            axes.add_line(Line2D(*ends.T, color="black", linewidth=0.4))
