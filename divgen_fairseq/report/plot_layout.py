"""Plot data and its mapping to pixel coordinates. The template plot.html renders a `Plot` as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# The size of the SVG, and the edges of the plot area within it, in pixels.
WIDTH, HEIGHT = 360, 270
LEFT, RIGHT, TOP, BOTTOM = 54, WIDTH - 14, 10, HEIGHT - 44

_MAX_TICK_INTERVALS = 6

Interval = tuple[float, float]


@dataclass(frozen=True)
class Point:
    """A data point. Its intervals are drawn as error bars."""

    x: float
    y: float
    x_interval: Interval | None = None
    y_interval: Interval | None = None
    tooltip: str = ""


@dataclass(frozen=True)
class Series:
    """Points of one color.

    Attributes:
        system_index: The index of the system, which selects the color, or None for the reference.
        points: The data.
        show_line: Whether to connect the points.
        show_markers: Whether to draw a marker and error bars at each point.
    """

    system_index: int | None
    points: Sequence[Point]
    show_line: bool = False
    show_markers: bool = True


@dataclass(frozen=True)
class Axis:
    """An axis from `low` to `high`, with `ticks` as (value, label) pairs."""

    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    def normalize_value(self, value: float) -> float:
        """Map `value` linearly, so that `low` becomes 0 and `high` becomes 1."""
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Plot:
    """A scatter or line plot."""

    title: str
    caption: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]

    def scale_x(self, value: float) -> float:
        """Return the pixel coordinate of `value` on the x axis."""
        return round(LEFT + self.x_axis.normalize_value(value) * (RIGHT - LEFT), 1)

    def scale_y(self, value: float) -> float:
        """Return the pixel coordinate of `value` on the y axis."""
        return round(BOTTOM - self.y_axis.normalize_value(value) * (BOTTOM - TOP), 1)


def make_linear_axis(label: str, values: Sequence[float]) -> Axis:
    """Return a linear axis with ticks at round numbers.

    Args:
        label: The axis label.
        values: The values that the axis must cover.
    """
    margin = 0.08 * (max(values) - min(values))
    margin = margin if margin > 1e-9 else 1
    low, high = min(values) - margin, max(values) + margin
    magnitude = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICK_INTERVALS))
    steps = (magnitude * factor for factor in (1, 2, 5, 10))
    tick_step = next(step for step in steps if (high - low) / step <= _MAX_TICK_INTERVALS)
    ticks = [
        index * tick_step for index in range(math.ceil(low / tick_step), math.floor(high / tick_step) + 1)
    ]
    return Axis(label, low, high, [(tick, f"{tick:.6g}") for tick in ticks])


def make_log_axis(label: str, exponents: Sequence[float]) -> Axis:
    """Return a logarithmic axis with ticks at powers of 10.

    Args:
        label: The axis label.
        exponents: The base-10 logarithms of the values that the axis must cover.
    """
    low = math.floor(min(exponents))
    high = max(math.ceil(max(exponents)), low + 1)
    ticks = [(exponent, f"{10.0**exponent:,.{max(0, -exponent)}f}") for exponent in range(low, high + 1)]
    return Axis(label, low, high, ticks)


def make_category_axis(label: str, categories: Sequence[str]) -> Axis:
    """Return an axis with category i at value i.

    Args:
        label: The axis label.
        categories: The tick labels.
    """
    return Axis(label, -0.5, len(categories) - 0.5, list(enumerate(categories)))
