import csv
import gzip
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import symgraph as sg
from symgraph.cli import main
from symgraph.manifold import TSNE


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sg.config.change_flags(mode="numpy"):
        yield


def tsne(*arguments):
    main(["tsne", "--iterations", "5", "--perplexity", "5", *arguments])


def saved(name):
    header, *rows = csv.reader(Path(name).read_text("utf-8-sig").splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def coordinates(name):
    return np.array([saved(name)["tsne0"], saved(name)["tsne1"]], "float32").T


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.astype("u1").tobytes()
    )


def test_with_no_file_it_maps_the_digits(digits):
    with sg.config.change_flags(mode="llvm"):
        tsne()
    assert saved("digits.tsne.csv")["digit"] == list(map(str, digits[1]))
    assert len(np.unique(imread("digits.tsne.png").reshape(-1, 4)[::7], axis=0)) > 10


def test_every_format_gives_the_estimators_map(digits):
    X, labels = digits[0][:40], digits[1][:40]
    np.save("a.npy", np.column_stack([X, labels]))
    Path("b-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X.reshape(-1, 8, 8))))
    Path("labels-idx1-ubyte").write_bytes(idx(labels))
    np.savetxt("c.tsv", np.column_stack([labels, X]), "%.1f", "\t", "\r\n", encoding="utf-8-sig")
    tsne("a.npy", "--labels", "-1")
    tsne("b-idx3-ubyte.gz", "--labels-file", "labels-idx1-ubyte", "-o", "b.tsne.csv")
    tsne("c.tsv", "--labels", "1")
    expected = TSNE(perplexity=5, max_iter=5, random_state=0).fit_transform(X)
    for name in "abc":
        np.testing.assert_array_equal(coordinates(f"{name}.tsne.csv"), expected)
        assert list(map(float, [*saved(f"{name}.tsne.csv").values()][2])) == labels.tolist()


def test_an_array_loses_rows_only_on_request(blobs, capsys):
    array = np.column_stack([blobs[1], blobs[0]])
    array[3, 2] = np.nan
    np.save("a.npy", array)
    with pytest.raises(SystemExit, match="row 4, column 3 has no finite number"):
        tsne("a.npy", "--labels", "1")
    tsne("a.npy", "--labels", "1", "--drop-incomplete", "--drop-row", "1")
    assert [saved("a.tsne.csv")[name][:3] for name in ("row", "column 1")] == [list("235"), list("121")]
    assert "dropped 1 of 59 rows" in capsys.readouterr().err


def test_standardizing_removes_the_units(blobs, capsys):
    np.save("a.npy", blobs[0])
    np.save("b.npy", blobs[0] * 2.0 ** np.array([0, 900, -900, 7, 1]))
    for name in "ab":
        tsne(f"{name}.npy", "--standardize", "--pca", "3")
    np.testing.assert_array_equal(coordinates("a.tsne.csv"), coordinates("b.tsne.csv"))
    for name, is_lopsided in [("a", False), ("b", True)]:
        tsne(f"{name}.npy")
        assert ("column 2 has 100% of the variance" in capsys.readouterr().err) == is_lopsided


RECORDS = np.random.default_rng(0).choice(np.arange(100_000, 1_000_000), 60, replace=False)


def write_with_records(features, name, place):
    rows = [list("abcde"), *features.tolist()]
    for row, cell in zip(rows, [name, *RECORDS], strict=True):
        row.insert(place, cell)
    Path("a.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))


@pytest.mark.parametrize(("name", "place"), [("patient", 0), ("Record No.", 2), ("customerNumber", 5)])
def test_record_numbers_are_copied_and_find_their_labels(blobs, name, place, capsys):
    features = blobs[0].round(3)
    write_with_records(features, name, place)
    pairs = sorted(zip(RECORDS, blobs[1], strict=True))
    Path("kinds.csv").write_text(f"{name},kind\n" + "".join(f"{record},{kind}\n" for record, kind in pairs))
    tsne("a.csv", "--labels-file", "kinds.csv")
    expected = TSNE(perplexity=5, max_iter=5, random_state=0).fit_transform(features)
    np.testing.assert_allclose(coordinates("a.tsne.csv"), expected, rtol=1e-3)
    assert [saved("a.tsne.csv")[x] for x in (name, "kind")] == [
        list(map(str, x)) for x in (RECORDS, blobs[1])
    ]
    assert f"{name!r} is an id" in capsys.readouterr().err


@pytest.mark.parametrize(("file", "column"), [("a.csv", "Akte"), ("a.npy", "column 3")])
def test_it_asks_about_whole_numbers_that_would_swamp_the_rest(blobs, file, column, capsys):
    write_with_records(blobs[0], "Akte", 2)
    np.save("a.npy", np.insert(blobs[0], 2, RECORDS, axis=1))
    with pytest.raises(SystemExit, match=f"record numbers, pass --ignore '?{column}'?;.*--keep '?{column}"):
        tsne(file)
    for flags, count in [(["--ignore", column], 5), (["--keep", column], 6), (["--standardize"], 6)]:
        tsne(file, *flags)
        assert f"60 rows, {count} features" in capsys.readouterr().out


def test_whole_numbers_that_are_measurements_stay_features(blobs, capsys):
    for name in ["annual_income", "Gewicht (g)"]:
        write_with_records(blobs[0], name, 0)
        tsne("a.csv")
        assert "6 features" in capsys.readouterr().out
    Path("a.csv").write_text("patient,x\n" + "".join(f"{k % 2},{k}.5\n" for k in range(20)))
    tsne("a.csv")
    assert "2 features" in capsys.readouterr().out


def test_labels_that_differ_by_case_or_spaces_are_pointed_out(capsys):
    Path("a.csv").write_text("kind,x\nT cell,1.5\nt  cell,2\nB,3\nB ,9\nC,4\nC,7")
    tsne("a.csv", "--labels", "kind")
    assert "differ only by case or spaces: 'T cell', 't  cell'; 'B', 'B '." in capsys.readouterr().err
    assert saved("a.tsne.csv")["kind"] == ["T cell", "t  cell", "B", "B", "C", "C"]


def test_the_page_says_what_it_holds_and_holds_no_ignored_column(capsys):
    rows = (f"P{k},{'ab'[k % 2]},{k}00,{k % 3}.5,{k % 4}\n" for k in range(8))
    Path("a.csv").write_text("name,kind,salary,x,y\n" + "".join(rows))
    for flag, names, contents in [
        ("--html-map-only", ["kind"], "'kind'."),
        ("--html", ["name", "kind", "x", "y"], "'name', 'kind' and 2 features."),
    ]:
        tsne("a.csv", "--ignore", "salary", flag)
        page = Path("a.tsne.html").read_text("utf-8").replace("&#x27;", "'")
        assert [
            x["name"] for x in json.loads(re.search('id="data">(.*?)</script>', page)[1])["columns"]
        ] == names
        assert f"The page holds each row's {contents}" in page and "salary" not in page
    assert contents in capsys.readouterr().err and "salary" in saved("a.tsne.csv")


def test_only_a_named_file_or_an_earlier_result_is_replaced(blobs):
    np.save("a.npy", blobs[0])
    Path("a.csv").write_text("the user's own")
    with pytest.raises(SystemExit, match=r"a\.csv is no earlier result"):
        tsne("a.npy", "-o", "a.png")
    assert Path("a.csv").read_text() == "the user's own"
    tsne("a.npy", "-o", "a.csv"), tsne("a.npy", "-o", "a.png")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_private_results_stay_private(blobs):
    np.save("a.npy", blobs[0])
    paths = [Path(f"a.tsne.{suffix}") for suffix in ("csv", "png", "svg", "pdf", "html")]
    for path in paths:
        path.touch(0o600)
    tsne("a.npy", "--html", "--svg", "--pdf")
    assert all(path.stat().st_size and path.stat().st_mode & 0o777 == 0o600 for path in paths)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"a,b\n1,2\n3,x\n5,6\n", [], "in.csv: row 3, column 'b'"),
        ("größe,b\n1,2\n3,4\n".encode("cp1252"), [], "--encoding cp1252"),
        (b'a,b\n1,2\n"3,4\n5,6\n', [], "quotation mark may not be closed"),
        (b"PK\x03\x04...", [], "cannot be read as a workbook"),
        (idx(np.zeros((3, 2)))[:-1], [], r"shape \(3, 2\) has 18 bytes, not 17"),
        (b"a,b\n1,2\n", [], "at least 2 rows"),
        (b"a,b\n1,2\n3,4\n", ["-o", "in.csv"], "would overwrite in.csv"),
        (b"a,b\n1,2\n3,4\n", ["-o", "absent/map.csv"], "no folder absent"),
        (b"a,b\n1,2\n3,4\n", ["--labels-file", "in.csv"], "2 columns.*--labels COLUMN"),
        (b"a,b\n1,2\n3,4\n", ["--labels-file", "absent"], "No such file"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(content, arguments, message):
    Path("in.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        tsne("in.csv", *arguments)
    assert [path.read_bytes() for path in Path().iterdir()] == [content]


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(SystemExit, match=r'(?s)needs pandas.*pip install "\.\[tsne\]"'):
        tsne()


@pytest.mark.parametrize("flag", ["--pca", "--dimensions", "--iterations"])
def test_a_count_of_zero_is_refused_under_the_flags_name(flag, capsys):
    with pytest.raises(SystemExit):
        tsne(flag, "0")
    assert f"argument {flag}: '0' is not a whole number from 1 up" in capsys.readouterr().err
