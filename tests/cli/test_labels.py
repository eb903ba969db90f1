"""A labels file gives each row its own label however it was saved, or a message with the cause."""

import io

import numpy as np
import pytest

from symgraph.cli.tables.labels import labels_from
from symgraph.cli.tables.table import InputError, Table

IDS = ["482913", "117204", "930561", "250078", "671342"]
KINDS = ["cat", "dog", "cat", "emu", "dog"]


def read(text, chosen=None, has_ids=True):
    return labels_from(
        io.StringIO(text), Table(np.zeros((5, 2)), {"patient": IDS} if has_ids else {}), chosen
    )[1]


def lines(*columns, header=None, separator=",", order=range(5)):
    rows = [separator.join(str(column[k]) for column in columns) for k in order]
    return "\n".join(rows if header is None else [header, *rows]) + "\n"


SHUFFLED = [3, 0, 4, 2, 1]
FORMS = {
    "plain": lines(KINDS),
    "a header": lines(KINDS, header="label"),
    "an unusual header": lines(KINDS, header="Tierart"),
    "quoted": lines([f'"{kind}"' for kind in KINDS], header='"x"'),
    "blank lines": "\n" + lines(KINDS, header="diagnosis").replace("\n", "\n\n"),
    "a trailing separator": lines(KINDS, [""] * 5),
    "pandas's index": lines(range(5), KINDS, header=",0"),
    "pandas's index after a split": lines([7, 2, 9, 0, 4], KINDS, header=",kind"),
    "R's row names": lines(range(1, 6), KINDS, header="x"),
    "a counter": lines(range(1, 6), KINDS, separator="\t"),
    "ids": lines(IDS, KINDS),
    "ids and a header": lines(IDS, KINDS, header="patient;diagnosis", separator=";"),
    "ids last": lines(KINDS, IDS, header="kind,patient"),
    "ids and spaces": lines(IDS, KINDS, separator="  "),
    "ids and a comma with a space": lines(IDS, KINDS, separator=", "),
    "file names": lines([f"{k}.png" for k in "abcde"], KINDS),
    "more columns": lines(IDS, "mfmfm", KINDS, header="patient,sex,class"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_ids", [True, False])
def test_each_form_gives_the_same_labels(form, has_ids):
    assert read(FORMS[form], has_ids=has_ids) == KINDS


@pytest.mark.parametrize("header", [None, "patient,kind", "ID,kind"])
@pytest.mark.parametrize("more", ["", "555555,yak\n"])
def test_labels_follow_the_ids_that_both_files_have(header, more):
    assert read(lines(IDS, KINDS, header=header, order=SHUFFLED) + more) == KINDS


@pytest.mark.parametrize(
    "labels",
    [
        ["Paris, France", "Oslo, Norway", "Lyon, France", "Rome, Italy", "Nice, France"],
        ["Ann Lee", "Bo Lee", "Cy Fox", "Di Fox", "Ed Ng"],
        ["cat", "cat,dog", "", "dog", "007"],
        ["other", "1", "2", "1", "2"],
        ["class", "order", "class", "genus", "order"],
    ],
)
def test_a_line_that_is_one_label_stays_whole(labels):
    assert read(lines(labels)) == read(lines(labels, header="label")) == labels


def test_a_blank_line_below_a_header_is_a_missing_label():
    assert read("Tierart\ncat\n\ncat\nemu\ndog") == ["cat", "", "cat", "emu", "dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no labels"),
        (lines(KINDS, header="label", order=range(4)), "4 labels for 5 rows, below the header 'label'"),
        (lines(KINDS) + "cat", "6 labels for 5 rows"),
        (lines(KINDS, "mfmfm", header="kind,sex"), "2 columns .'kind', 'sex'.*--labels COLUMN"),
        (lines(IDS, KINDS, header="patient,kind").replace("117204", "1"), "no label for '117204'"),
        (lines(IDS, KINDS).replace("117204", "1"), "no label for '117204'"),
        (lines(IDS, KINDS, header="patient,label", order=[0, 1, 1, 2, 3]), "more than one row for '117204'"),
        (lines(IDS, KINDS).replace("emu", "emu,old"), "row 4 has 3 cells"),
        (lines(range(5), KINDS, order=SHUFFLED), "out of order.*--labels 2"),
    ],
)
def test_a_doubt_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_labels_are_not_paired_with_rows_by_a_guess():
    shuffled = Table(np.zeros((5, 2)), {"column 1": list("41532")})  # R's write.csv(iris[sample(150), ])
    with pytest.raises(InputError, match="may count its rows, or match"):
        labels_from(io.StringIO(FORMS["R's row names"]), shuffled, None)
    cells = Table(np.zeros((5, 2)), {"barcode": [f"AC{x}-1" for x in IDS]})
    text = io.StringIO(lines([f"AC{x}" for x in IDS], KINDS, header=",kind", order=SHUFFLED))
    with pytest.raises(InputError, match=r"lacks the ids of column 1, such as 'AC250078'.*--labels 2"):
        labels_from(text, cells, None)
    assert labels_from(text, cells, "2") == ("kind", [KINDS[k] for k in SHUFFLED])


@pytest.mark.parametrize("chosen", ["kind", "KIND", "1", "-2"])
def test_the_user_chooses_the_column(chosen):
    assert read(lines(KINDS, "mfmfm", header="kind,sex"), chosen) == KINDS
