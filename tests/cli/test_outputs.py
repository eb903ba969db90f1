"""Pictures and the page: colours, names, and users' text as text."""

import base64
import csv
import json
import re
import zlib
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from scipy import sparse

from symgraph.cli.outputs import page, picture
from symgraph.cli.outputs.colours import GREY, anchors, colouring_of
from symgraph.cli.outputs.coordinates import write_coordinates
from symgraph.cli.tables.table import Table

ODD = ["-1", "007", "=1+1", "</script><b>x</b>", r"$\frac$", "_hidden", "größe & co", "$data", "<!--"]
POINTS = np.random.default_rng(0).normal(size=(90, 3)).astype("float32")
TABLE = Table(sparse.csr_array(POINTS * [1, 3, 2]), {"@<i>": ODD * 10}, "@<i>", names=["a", "b", "c"])


def colouring(labels):
    return colouring_of(Table(None, {"label": labels}), "label")


def test_legends_are_in_natural_order():
    assert colouring(["10", "9", "-1", "-2", "0.5"]).names == ("-2", "-1", "0.5", "9", "10")
    assert colouring(["c10", "", "C9", "b", "c1"]).names == ("b", "c1", "C9", "c10", "(blank)")


def test_forty_labels_get_distinct_colours_and_names_that_do_not_overlap():
    labels = [f"type {k % 40}" for k in range(90)]
    result = colouring(labels)
    assert [result.names[group] for group in result.groups] == labels
    assert min(np.linalg.norm(np.subtract(*x)) for x in combinations(map(to_rgb, result.colours), 2)) > 0.12
    texts = picture.draw(POINTS[:, :2], result, "").axes[0].texts
    assert {text.get_text() for text in texts} == set(labels)
    assert not any(a.overlaps(b) for a, b in combinations([text.get_window_extent() for text in texts], 2))


def test_still_more_labels_share_a_grey_or_a_scale():
    result = colouring([f"name {k}" for k in range(60)] + ["name 59"])
    assert (result.names[-2:], result.colours[-1]) == (("name 59", "(12 more)"), GREY)
    np.testing.assert_array_equal(colouring(["", *(f"{k},5" for k in range(30))]).values[:2], [np.nan, 0.5])
    assert len(colouring(list(map(str, range(40)))).names) == 40


def test_a_name_goes_on_its_groups_largest_cluster():
    plane = POINTS[:, :2] + np.repeat([0, 50, 100], [20, 30, 40])[:, None] * [1, 0] * 2
    plane[:50] *= 3
    assert anchors(plane, colouring(["x"] * 90))[0] >= 50


def test_text_stays_text_in_the_csv_and_the_pictures(tmp_path):
    write_coordinates(tmp_path / "a.csv", POINTS, TABLE)
    header, *rows = csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert [header[3], *(row[3] for row in rows[:4])] == ["'@<i>", "-1", "007", "'=1+1", ODD[3]]
    picture.write_pictures([tmp_path / "a.svg"], POINTS, colouring_of(TABLE, "@<i>"), "a\x01$b$")
    texts = [x.text for x in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")]
    assert sorted(texts) == sorted([*ODD, *ODD, "@<i>", "a $b$, axes 1 and 2 of 3"])


def test_many_points_are_one_image_in_an_svg(tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "_MOST_AS_SHAPES", 10)
    picture.write_pictures([tmp_path / "a.svg"], POINTS, colouring(["a", "b"] * 45), "")
    svg = (tmp_path / "a.svg").read_text("utf-8")
    assert svg.count("<image") == 1 and svg.count("<use") < 10


def written_page(path, first):
    page.write_page(path, POINTS, TABLE, colouring_of(TABLE, first), "<b>title", False)
    return path.read_text("utf-8")


def page_data(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def unpacked(text, dtype):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def test_the_page_holds_every_axis_and_column(tmp_path):
    text = written_page(tmp_path / "a.html", "@<i>")
    assert "<b>" not in text and "<!--" not in text and "http" not in text
    data = page_data(text)
    np.testing.assert_array_equal([unpacked(axis, "<f4") for axis in data["axes"]], POINTS.T)
    labels, *features = data["columns"]
    assert [labels["names"][k] for k in unpacked(labels["groups"], "u1")] == ODD * 10
    values = pd.DataFrame({x["name"]: unpacked(x["values"], "<f4") for x in features})
    np.testing.assert_allclose(values[["a", "b", "c"]], TABLE.features.toarray(), rtol=1e-6)


def test_a_full_page_keeps_the_chosen_feature_and_those_that_vary_most(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_FEATURE_VALUES", 90)
    with pytest.warns(UserWarning, match="room for the 2 features"):
        data = page_data(written_page(tmp_path / "a.html", "A"))
    assert ([x["name"] for x in data["columns"]], data["first"]) == (["@<i>", "a", "b"], "a")
