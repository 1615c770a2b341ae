"""The function's name, and the forms of a report."""

import json
from html.parser import HTMLParser

import pytest

import polyaccel as pa
from polyaccel.compare.findings import Difference, Point, Trace
from polyaccel.compare.report import Report, merge
from polyaccel.errors import InvalidTypeError, UnsupportedError
from tests.processes import python

NAME = "<script>alert(1)</script>\x1b[2J&"


def report_of(rank, position):
    found = Difference("gelu", "value", NAME, NAME, NAME, NAME, "forward", [NAME], position)
    found.ranks, found.reproducer, found.host_op = [rank], NAME, "gelu"
    report = Report(9, [found], devices={"npu"}, already_on_host=["roll"])
    report.ops["gelu"] = 9
    report.not_compared[NAME, NAME] = 1
    report.modules[NAME, NAME] = 9, float("inf")
    report.trace.add(Point(position, float("inf"), NAME, NAME))
    return report


@pytest.mark.parametrize("order", [1, -1])
def test_the_function_and_the_package_share_their_name(order):
    lines = ["import polyaccel.compare.report as module", "from polyaccel import compare"][::order]
    lines += [
        "import inspect, sys, polyaccel as pa",
        "assert compare is pa.compare and 'fn' in inspect.signature(compare).parameters",
        "assert hasattr(pa.compare(), '__enter__') and module.Report is pa.compare.Report",
        "assert not {'torch', 'jax'} & set(sys.modules)",
    ]
    python("\n".join(lines))


def test_misuse_names_the_way_out():
    with pytest.raises(InvalidTypeError, match=r"not pa.compare\(fn\(x\)\)"):
        pa.compare(3.0)
    pa.set_backend("numpy")
    with pytest.raises(UnsupportedError, match="no compare part"):
        pa.compare(abs, 1)


def test_ranks_merge_into_one_difference_for_each_place():
    whole = merge([report_of(1, 7), report_of(0, 3)])
    document = json.loads(whole.to_json())
    (found,) = document["differences"]
    assert (found["ranks"], found["calls"], found["position"]) == ([0, 1], 2, 3)
    assert (document["compared"], document["cure"]) == (18, "POLYACCEL_HOST_OPS=roll,gelu")
    assert "2 of 18, on rank 0, 1" in str(whole)


def test_names_stay_text():
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    report, tags, texts = report_of(0, 3), set(), []
    Reader().feed(report.to_html())
    assert "script" not in tags and {"svg", "circle", "details", "table"} <= tags
    assert sum("<script>alert(1)</script>" in text for text in texts) >= 8
    assert "\x1b" not in str(report) + report.to_html()


def test_a_long_trace_stays_short_and_keeps_its_peak():
    trace = Trace()
    for position in range(30_000):
        trace.add(Point(position, 5 if position == 777 else 0.1, "mm", ""))
    assert 1000 < len(trace.points) <= 2048
    assert [point.position for point in trace.points if point.share > 1] == [777]
