"""Every format gives the fit the same array as a clean CSV, and a damaged file gets a message."""

import gzip
import io
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from symgraph import manifold
from symgraph.cli import main, preparing
from symgraph.cli.formats import guards
from symgraph.cli.outputs import picture

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(0.7, (12, 5))
REALS = COUNTS * RANDOM.random(COUNTS.shape).round(15)  # a workbook holds 15 digits
GENES = ["CD4", "CD8", "LYZ", "NKG7", "PPBP"]
CELLS = [f"c{k}" for k in range(12)]
KINDS = ["T", "T", "B"] * 4


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    """Runs the command with a stand-in for the estimator. Gives the array that it got, and the saved CSV."""
    arrays = []

    class Recorder:
        method_, kl_divergence_ = "none", 0.0

        def __init__(self, *_, **__):
            pass

        def fit_transform(self, rows):
            arrays.append(rows)
            return np.zeros((rows.shape[0], 2))

    def run(*arguments):
        main(["tsne", *arguments, "-o", "out.csv"])
        return arrays[-1], pd.read_csv("out.csv", dtype=str).to_dict("list")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(manifold), "TSNE", Recorder)
    monkeypatch.setattr(picture, "write_pictures", lambda *_: None)
    return run


def frame(values):
    return pd.DataFrame(values, pd.Index(CELLS, name="cell"), GENES).assign(kind=KINDS)


def dense(rows):
    return rows.toarray() if sparse.issparse(rows) else rows


def write(name, values):
    """Save the cells' `values` in the format that the name tells: as genes by cells if it starts with "t"."""
    table, matrix = frame(values), sparse.csr_matrix(values)
    if name.startswith("t."):
        table, matrix, values = table.T.rename_axis("gene"), matrix.T, values.T
    match name.partition(".")[2]:
        case "csv" | "csv.gz":
            table.to_csv(name)
        case "xlsx":
            pytest.importorskip("python_calamine"), pytest.importorskip("openpyxl")
            table.to_excel(name)
        case "parquet" | "feather" as kind:
            pytest.importorskip("pyarrow")
            table = table.drop(index="kind").astype(values.dtype) if name.startswith("t.") else table
            getattr(table, f"to_{kind}")(name)
        case "npz":
            np.savez_compressed(name, X=values, kind=KINDS)
        case "sparse.npz":
            sparse.save_npz(name, matrix)
        case "mtx":
            mmwrite(name, matrix)
        case "10x":
            Path(name).mkdir()
            mmwrite(f"{name}/matrix.mtx", matrix.T)
            Path(name, "barcodes.tsv.gz").write_bytes(gzip.compress("\n".join(CELLS).encode()))
            Path(name, "features.tsv").write_text("".join(f"E{x}\t{x}\tGene Expression\n" for x in GENES))
        case "h5ad":
            anndata = pytest.importorskip("anndata")
            obs = pd.DataFrame({"kind": pd.Categorical(KINDS)}, CELLS)
            data = anndata.AnnData(sparse.csr_matrix(dense(matrix.T if name[0] == "t" else matrix)), obs)
            data.var_names, data.obsm["X_pca"], data.layers["twice"] = GENES, REALS[:, :3], 2 * COUNTS
            (data.T if name[0] == "t" else data).write_h5ad(name)


FORMATS = ["csv.gz", "xlsx", "parquet", "feather", "npz", "sparse.npz", "mtx", "h5ad"]
FILES = [f"{order}.{kind}" for order in "at" for kind in FORMATS] + ["a.10x"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", ["counts", "reals with gaps"])
def test_each_format_gives_the_array_of_a_clean_csv(fitted, name, kind):
    values, expected, flags = COUNTS, COUNTS, []
    if kind != "counts":
        values, flags = REALS.copy(), ["--impute", "--log1p"]
        values[[2, 7], [1, 3]] = np.nan
        expected = np.log1p(np.where(np.isnan(values), np.nanmedian(values, axis=0), values))
    write("clean.csv", values), write(name, values)
    clean, _ = fitted("clean.csv", *flags)
    rows, saved = fitted(name, *flags, *(["--transpose"] if name[0] == "t" else []))
    np.testing.assert_array_equal(clean, expected)
    np.testing.assert_array_equal(rows, clean, strict=True)
    if not name.endswith(("npz", "mtx")):
        assert CELLS in saved.values()
    if name in ("a.xlsx", "t.xlsx", "t.csv.gz", "a.parquet", "a.npz", "a.h5ad", "t.h5ad"):
        assert saved["kind"] == KINDS


def test_sparse_rows_are_standardized_and_dropped_as_dense_ones_are(fitted, monkeypatch):
    monkeypatch.setattr(preparing, "_SMALL_MATRIX", 0)
    monkeypatch.setattr(preparing, "_DENSE_SHARE", 1)
    values = REALS.copy()
    values[4, 2] = np.nan
    write("a.csv", values), write("a.10x", values)
    flags = ["--standardize", "--drop-incomplete", "--ignore", "cd8"]
    (clean, _), (rows, saved) = fitted("a.csv", *flags), fitted("a.10x", *flags)
    assert sparse.issparse(rows) and saved["barcode"] == CELLS[:4] + CELLS[5:]
    np.testing.assert_allclose(dense(rows) - dense(rows).mean(axis=0), clean, atol=1e-12)
    np.testing.assert_allclose(fitted("a.10x", *flags, "--metric", "cosine")[0], clean, atol=1e-12)


@pytest.mark.parametrize("most_dense", [0, 1000])
def test_a_sparse_matrix_has_the_components_of_a_dense_one(fitted, most_dense, monkeypatch):
    monkeypatch.setattr(preparing, "_SMALL_MATRIX", most_dense)
    values = np.eye(12, 5) * [3, 1, 4, 15, 9]
    write("a.csv", values), write("a.10x", values)
    flags = ["--log1p", "--standardize", "--pca", "3"]
    np.testing.assert_array_equal(fitted("a.10x", *flags)[0], fitted("a.csv", *flags)[0], strict=True)
    assert sparse.issparse(fitted("a.10x")[0]) == (most_dense == 0)


def test_a_sparse_graph_of_distances_stays_sparse(fitted):
    sparse.save_npz("a.npz", sparse.csr_array(1 - np.eye(4)))
    assert sparse.issparse(fitted("a.npz", "--metric", "precomputed")[0])


def test_a_count_may_have_an_exponent_in_matrix_market(fitted):
    Path("a.mtx").write_bytes(MARKET.replace(b"real", b"integer") + b"% a, b\n2 2 2\n1 1 1e+05\n2 2 7")
    assert fitted("a.mtx")[0].tolist() == [[100_000, 0], [0, 7]]


def test_labels_find_the_barcodes_of_a_10x_folder(fitted):
    write("a.10x", COUNTS)
    frame(COUNTS)["kind"][::-1].rename_axis("Barcode").to_csv("kinds.csv")
    assert fitted("a.10x", "--labels-file", "kinds.csv")[1]["kind"] == KINDS


def test_use_chooses_an_array_of_anndata(fitted):
    write("a.h5ad", COUNTS)
    np.testing.assert_array_equal(fitted("a.h5ad", "--use", "x_pca", "--labels", "Kind")[0], REALS[:, :3])
    np.testing.assert_array_equal(fitted("a.h5ad", "--use", "twice")[0], 2 * COUNTS)
    with pytest.raises(SystemExit, match=r"no array .*'X_umap', only 'X', 'X_pca', 'twice'"):
        fitted("a.h5ad", "--use", "X_umap")


def test_parquet_may_have_an_index_and_a_column_of_vectors(fitted):
    pytest.importorskip("pyarrow")
    index = pd.Index(RANDOM.permutation(12), name="order of arrival")
    pd.DataFrame({"kind": KINDS, "embedding": list(REALS)}, index).to_parquet("a.parquet")
    rows, saved = fitted("a.parquet")
    np.testing.assert_array_equal(rows, REALS)
    assert saved["order of arrival"] == list(map(str, index))


def test_a_workbook_as_people_lay_it_out(fitted, capsys):
    pytest.importorskip("python_calamine")
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    rows = [
        ["Animals"],
        [],
        ["kind", "share", "mass"],
        ["cat", 0.125, 3],
        [None, 0.07, "4"],
        ["007", 1.234, 9],
    ]
    for row in rows:
        sheet.append([None, *row])
    sheet.merge_cells("B1:D1"), sheet.merge_cells("B4:B5")
    book.save("a.xlsx")
    for flags in [[], ["--sheet", "data"], ["--sheet", "2"]]:
        rows, saved = fitted("a.xlsx", *flags)
        assert (rows.tolist(), saved["kind"]) == ([[0.125, 3], [0.07, 4], [1.234, 9]], ["cat", "cat", "007"])
    assert "read the sheet 'Data'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="no sheet 'x', only 'Sheet', 'Data'"):
        fitted("a.xlsx", "--sheet", "x")
    for cell, value, message in [
        ("D5", "#DIV/0!", "row 5, column 'mass' has no finite number"),
        ("D5", "=D4+1", "cell D5 has a formula that was never calculated"),
        ("CA1048576", 1, "reaches column CA and row 1048576: delete any stray cell"),
    ]:
        sheet[cell] = value
        book.save("a.xlsx")
        with pytest.raises(SystemExit, match=message):
            fitted("a.xlsx")


def test_a_formula_gives_its_stored_result_unless_that_is_a_placeholder(fitted):
    pytest.importorskip("python_calamine"), pytest.importorskip("openpyxl")
    pd.DataFrame({"x": [3, 5], "y": ["=A2-3", 4]}).to_excel("a.xlsx", index=False, engine="openpyxl")
    for name, setting in [("calculated.xlsx", b"0"), ("placeholder.xlsx", b"1")]:  # as XlsxWriter leaves it
        with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile(name, "w") as new:
            for part in old.namelist():
                xml = re.sub(rb"<v ?/>|<v></v>", b"<v>0</v>", old.read(part))
                new.writestr(part, xml.replace(b'fullCalcOnLoad="1', b'fullCalcOnLoad="' + setting))
    assert fitted("calculated.xlsx")[0].tolist() == [[3, 0], [5, 4]]
    with pytest.raises(SystemExit, match="cell B2 has a formula that was never calculated"):
        fitted("placeholder.xlsx")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_refused(fitted, kind):
    write(name := f"a.{kind}", COUNTS)
    Path(name).write_bytes(Path(name).read_bytes()[:-40])
    with pytest.raises(SystemExit, match="damaged or cut short"):
        fitted(name)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def saved_by(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(file, name, content):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)


MARKET = b"%%MatrixMarket matrix coordinate real general\n"
HUGE = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}
CSR = {"format": b"csr", "shape": (2, 2), "data": [1.0, 2], "indptr": [0, 1, 2]}
REFUSED = {
    "zeros.csv.gz": (gzip.compress(b"0,0\n" * 500_000), "would take over .* only [0-9,]+ bytes"),
    "zeros.npz": (saved_by(np.savez_compressed, np.zeros((500, 500))), "would take over"),
    "huge.npy": (saved_by(np.lib.format.write_array_header_1_0, HUGE), "cannot be read as an array"),
    "tall.mtx": (MARKET + b"9999999999 3 1\n1 1 2\n", "would take over"),
    "full.mtx": (MARKET + b"3 3 9999999999\n1 1 2\n", "claims 9,999,999,999 entries"),
    "comma.mtx": (MARKET + b"% a, b\n3 3 1\n1 1 2,5\n", "line 4 has ','"),
    "outside.mtx": (MARKET + b"3 3 1\n4 1 2\n", "damaged.*out of bounds"),
    "outside.npz": (saved_by(np.savez, **CSR, indices=[0, 10**6]), "damaged.*indices"),
    "two.npz": (saved_by(np.savez, a=COUNTS, b=REALS), "several arrays, 'a', 'b'.*--use"),
    "objects.npy": (saved_by(np.save, np.array([Trap()])), "Object arrays"),
    "objects.npz": (saved_by(np.savez, np.array([Trap()])), "Python objects are never loaded"),
    "table.pkl": (pickle.dumps(Trap()), "it is a pickle"),
    "table.json": (b'[{"a": 1, "b": 2}]', "it is JSON"),
    "table.zip": (saved_by(zipped, "a.csv", "1,2"), "zip archive.*unpack it"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_and_nothing_is_unpickled(fitted, name, monkeypatch):
    monkeypatch.setattr(guards, "_ALWAYS_ALLOWED", 100_000)
    content, message = REFUSED[name]
    Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        fitted(name)
    assert list(Path().iterdir()) == [Path(name)]


def test_a_small_file_that_claims_a_huge_table_is_refused(fitted, monkeypatch):
    pytest.importorskip("pyarrow")
    h5py = pytest.importorskip("h5py")
    monkeypatch.setattr(guards, "_ALWAYS_ALLOWED", 100_000)
    zeros = pd.DataFrame({"x": np.zeros(1_000_000)})
    zeros.to_parquet("a.parquet"), zeros.to_feather("a.feather", compression="zstd")
    write("a.h5ad", COUNTS)
    with h5py.File("a.h5ad", "a") as file:
        file.create_dataset("obsm/huge", (10**9, 50), "f4", chunks=True)
    for name in ["a.parquet", "a.feather", "a.h5ad"]:
        with pytest.raises(SystemExit, match="would take over"):
            fitted(name)


def test_a_file_too_large_for_the_memory_is_refused(fitted, monkeypatch):
    monkeypatch.setattr(guards, "available_bytes", lambda: 100)
    write("a.csv", COUNTS)
    with pytest.raises(SystemExit, match="half of the free memory"):
        fitted("a.csv")


def test_a_10x_folder_is_checked_and_never_overwritten(fitted):
    write("a.10x", COUNTS)
    Path("a.10x/features.tsv").write_text("E1\tCD4\n")
    with pytest.raises(SystemExit, match="1 genes and 12 barcodes, but its matrix is 5 by 12"):
        fitted("a.10x")
    Path("out.csv").hardlink_to("a.10x/matrix.mtx")
    with pytest.raises(SystemExit, match="would overwrite"):
        fitted("a.10x")


@pytest.mark.parametrize(("start", "library"), [(b"PAR1\0", "pyarrow"), (b"\x89HDF", "anndata")])
def test_a_missing_library_gets_its_install_command(fitted, start, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    Path("a").write_bytes(start)
    with pytest.raises(SystemExit, match=f"pip install {library}"):
        fitted("a")
