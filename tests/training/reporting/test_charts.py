import math
import re
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from fournee.training.reporting.charts import Series, line_chart

VALUES = st.floats(width=32)


def drawn(chart):
    pairs = " ".join(re.findall(r'points="([^"]*)"', chart)).split()
    return [tuple(map(float, pair.split(","))) for pair in pairs]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(VALUES, VALUES), max_size=6), st.booleans(), st.booleans())
def test_any_numbers_stay_inside_the_plot(points, log_x, log_y):
    chart = line_chart("t", [Series("s", points)], log_x=log_x, log_y=log_y)
    assert all(0 <= place <= 100 for point in drawn(chart) for place in point)


def test_points_lie_where_the_axis_says():
    chart = line_chart("t", [Series("s", [(0, 1), (5, math.nan), (10, 2), (40, 6)])])
    assert drawn(chart) == [(0, 100), (25, 80), (100, 0)]
    labels = [text.text for text in ElementTree.fromstring(chart).iter("text")]
    assert labels == [*"123456", "0", "10", "20", "30", "40", "step"]


def test_a_long_run_makes_a_small_chart_and_names_stay_text():
    series = [
        Series("<b>", [(step, 1 / step) for step in range(1, 100_000)]),
        Series("b", [(1, 1)]),
    ]
    chart = line_chart('"><script>', series)
    assert len(chart) < 10_000
    assert "<script>" not in chart and "&lt;b&gt;" in chart
