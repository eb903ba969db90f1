"""Tables as people save them give the clean table's numbers, or a message with the cause and the flag."""

import csv
import io

import numpy as np
import pytest

from symgraph.cli.tables.columns import sheet_table
from symgraph.cli.tables.table import Flags, InputError
from symgraph.cli.tables.text import read_text

CLEAN = "kind,length,mass\ncat,1.5,1200\ndog,-2.25,31\ncat,0.5,7\ndog,4,18\ncat,8.125,2\n"
NUMBERS = [[1.5, 1200], [-2.25, 31], [0.5, 7], [4, 18], [8.125, 2]]
KINDS = ["cat", "dog", "cat", "dog", "cat"]
LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read_table(text, **flags):
    return sheet_table(read_text(io.StringIO(text), Flags(**flags)), Flags(**flags))


def with_first_column(name, cells):
    return "\n".join(f"{cell},{line}" for cell, line in zip([name, *cells], LINES, strict=True))


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "German thousands": GERMAN.replace("1200", "1.200"),
    "French thousands": GERMAN.replace("1200", "1 200"),
    "a true minus": CLEAN.replace("-", "\u2212"),
    "blank rows": "\n" + CLEAN.replace("\ndog", "\n\n,,\n  \ndog") + ",,\n",
    "a title": "Animals\n\n" + CLEAN,
    "a padded title": "Animals;;\n;;\n" + GERMAN,
    "a title with commas": "Animals, weighed in May, June, July and August\nSource: a farm\n" + CLEAN,
    "a separator line": "sep=;\n" + GERMAN,
    "no header": CLEAN.split("\n", 1)[1],
    "no header, decimal commas": GERMAN.split("\n", 1)[1],
    "a title and no header": "Animals\n" + CLEAN.split("\n", 1)[1],
    "a header on two lines": CLEAN.replace("mass", '"mass\n(kg)"'),
    "equal names": CLEAN.replace("mass", "length"),
    "a trailing separator": CLEAN.replace("\n", ",\n"),
    "a trailing separator below the header": CLEAN.replace("\n", ",\n").replace("mass,", "mass"),
    "pandas's index after concat": with_first_column("", [0, 1, 2, 0, 1]),
    "R's write.table": with_first_column("", range(1, 6))[1:].replace(",", " "),
    "an id": with_first_column("sample_id", [17, 4, 95, 8, 23]),
    "an id with letters": with_first_column("ID", [17, 4, "4b", 8, 23]),
    "a counter": with_first_column("Nr", range(1, 6)),
    "pandas's index": with_first_column("", range(5)),
    "R's row names": with_first_column("", "abcde")[1:],
    "pandas's names": with_first_column("", range(5)).replace("length,mass", "0,1"),
    "names": with_first_column("name", "abcde"),
    "a fence": f"```csv\n{CLEAN}```\n",
    "Markdown": "Here it is:\n\n"
    + "".join(f"| {x.replace(',', ' | ')} |\n" for x in [LINES[0], ":--,--:,---", *LINES[1:]]),
    "percentages": "kind,length,mass\ncat,150%,1200\ndog,-225 %,31\ncat,50%,7\ndog,400%,18\ncat,812.5%,2",
    "dollars": 'kind,length,mass\ncat,$1.50,"$1,200"\ndog,($2.25),$31\ncat,$.5,7\ndog,$ 4,$18\ncat,$8.125,$2',
    "euros": GERMAN.replace("\n", " €\n").replace("1200", "1.200,00"),
    "dates": with_first_column("seen", [f"0{day}.05.2020" for day in range(1, 6)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_table(form):
    table = read_table(FORMS[form])
    assert table.features.tolist() == NUMBERS
    assert [label.strip() for label in table.descriptions[table.labels]] == KINDS


@pytest.mark.parametrize(
    ("form", "note"),
    [
        ("a title", "skipped a line above the table: 'Animals'"),
        ("no header", "no header: row 1 is data"),
        ("an id", "'sample_id' is an id"),
        ("names", "not features: 'name', 'kind'"),
        ("a trailing separator", "left out 'column 4', which is empty"),
    ],
)
def test_nothing_is_set_aside_silently(form, note, capsys):
    read_table(FORMS[form])
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message", "settings", "first_row"),
    [
        (
            "a;b\n1,200;5\n3,400;6",
            "'1,200' may have decimals or thousands.*--decimal",
            {"decimal": ","},
            [1.2, 5],
        ),
        ("a;b\n1.200;5\n3.400;6", "--decimal", {"decimal": ","}, [1200, 5]),
        ("1,5\n2,25\n7,5", "two numbers or one.*--sep", {"sep": ";"}, [1.5]),
        ("x,400,410,420\na,3,1,2\nb,5,9,1", "row 1 .*--header or --no-header", {"header": True}, [3, 1, 2]),
        (",17,4,95\na,3,1,2\nb,5,9,1", "--header or --no-header", {"header": True}, [3, 1, 2]),
        ('"17" "4"\n"1" 3 1\n"2" 5 9', "--header or --no-header", {"header": True}, [3, 1]),
        ("a,2020,b\n5,1,2\n3,4,7", "--header or --no-header", {"header": True}, [5, 1, 2]),
        ("x,y\nin m,in kg\n1.5,2\n3,4\n5,6", "row 2 .*a row of units", {"skip_rows": 1}, [1.5, 2]),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(text, message, settings, first_row):
    with pytest.raises(InputError, match=message):
        read_table(text)
    assert read_table(text, **settings).features[0].tolist() == first_row


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows of data"),
        ("a,b\nx,y\nz,w", "no column of numbers"),
        ("Title\n\n" + CLEAN.replace("31", "3l"), "row 5, column 'mass': '3l' is not a number"),
        (CLEAN.replace("31", ""), "row 3, column 'mass' has no finite number.*--drop-incomplete"),
        (CLEAN.replace("31", "NA"), "row 3, column 'mass' has no finite"),
        (CLEAN.replace("31", "#DIV/0!"), "row 3, column 'mass' has no finite"),
        ("a,b\n1.5,5-\n2,7-\n3,1\n", "row 2, column 'b': '5-' is not a number"),
        (CLEAN.replace("1200", "inf"), "row 2, column 'mass' has no finite"),
        ("1.5,NA\n2,3\n4,5\n", "row 1, column 2 has no finite"),
        (CLEAN.replace(",31", ""), "row 3, column 'mass' has no finite"),
        (CLEAN.replace("1200", "1,200"), "row 2 has 4 cells, but the table has 3"),
        (CLEAN.replace("dog,4", '"dog,4'), "EOF inside string"),
        ("x,y\n1.5,2,cat\n2.5,3,dog\n", "row 2 has 3 cells, but the table has 2"),
        ("a,b\n1.5,5%\n2,7\n", "row 3, column 'b': '7' is not in the unit of '5%'"),
        ("a,b\n1.5,$5\n2,7 €\n", "'7 €' is not in the unit of '.5'"),
        ("a;b\n1;1.200 €\n2;3.400 €\n", "may have decimals or thousands"),
        (CLEAN.replace("mass\n", "mass\n-,(cm),m2\n"), "row 2 ..\\(cm\\)., .m2.. .*a row of units"),
        (GERMAN.replace("0,5", "0.5"), "'0.5' is not a number with the decimal mark ','"),
    ],
)
def test_a_fault_names_its_place(text, message):
    with pytest.raises((InputError, csv.Error), match=message):
        read_table(text)


def test_dropped_rows_are_reported_and_the_rest_keep_their_numbers(capsys):
    table = read_table(CLEAN.replace("31", ""), drop_incomplete=True)
    assert table.descriptions == {"row": ["2", "4", "5", "6"], "kind": ["cat", "cat", "dog", "cat"]}
    assert "dropped 1 of 5 rows as incomplete: 3" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["code", "CODE", "2", "-2"])
def test_labels_stay_as_written(given):
    table = read_table("x,code,y\n1.5,007,2\n3,1.50,4\n5,NA,6\n7,,8", labels=given)
    assert table.descriptions == {"code": ["007", "1.50", "NA", ""]} and table.features.shape == (4, 2)


def test_the_user_overrules_the_guesses():
    table = read_table(FORMS["a counter"], ignore=["mass"], keep=["Nr"])
    assert np.array_equal(table.features.T, [[1, 2, 3, 4, 5], np.transpose(NUMBERS)[0]])
    assert list(table.descriptions) == ["kind", "mass"]
    with pytest.raises(InputError, match="no column 'weight', only 'kind', 'length', 'mass'"):
        read_table(CLEAN, labels="weight")


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (CLEAN + "Total,11.875,1258", 7),
        (FORMS["a counter"] + "\n\nSum:,,11.875,1258", 8),
        (FORMS["a counter"] + "\nSource: a farm", 7),
        (CLEAN.replace("mass\n", "mass\n,cm,g\n"), 2),
    ],
)
def test_a_row_that_is_no_data_is_named_and_can_be_dropped(text, row, capsys):
    with pytest.raises(InputError, match=f"--drop-row {row}"):
        read_table(text)
    table = read_table(text, drop_row=[row])
    assert (table.features.tolist(), table.descriptions[table.labels]) == (NUMBERS, KINDS)
    assert (
        f"dropped as asked: row {row}" in capsys.readouterr().err
        and str(row) not in table.descriptions["row"]
    )


def test_cells_far_below_the_first_rows_are_read_as_carefully():
    """pandas guesses types for each 8,192 rows of this width, and does not count the cells of their first."""
    header, plain = ";".join(f"x{k}" for k in range(65)), ";0" * 63
    rows = [f"{code};{k % 2}{plain}" for k, code in enumerate(["007"] * 8192 + ["A"] * 8200)]
    table = read_table("\n".join([header, *rows, f"B;2,5{plain}"]))
    assert (table.descriptions["x0"][0], table.features[-1, 0]) == ("007", 2.5)
    with pytest.raises(InputError, match=r"'2,500' may have decimals or thousands"):
        read_table("\n".join([header, *rows[-400:], f"B;2,500{plain}"]))
    with pytest.raises(InputError, match="row 8194 has 66 cells"):
        read_table("\n".join([header, *rows[:8192], f"B;2;5{plain}"]))


def test_imputing_makes_up_no_row_and_hides_no_infinity():
    assert read_table(CLEAN.replace("31", "NA"), impute=True).features[1, 1] == 12.5
    with pytest.raises(InputError, match="row 7 has no numbers"):
        read_table(CLEAN + "Source: a farm", impute=True)
    with pytest.raises(InputError, match=r"row 5, column 'mass'.*infinity"):
        read_table(CLEAN.replace("31", "").replace("18", "inf"), impute=True)


def test_average_can_be_a_label():
    assert read_table(CLEAN.replace("cat", "average")).features.tolist() == NUMBERS


def test_a_counter_is_still_one_without_a_row():
    table = read_table(FORMS["a counter"], drop_row=[3])
    assert table.descriptions["Nr"] == ["1", "3", "4", "5"]
    with pytest.raises(InputError, match="row 9, which holds no data"):
        read_table(CLEAN, drop_row=[9])


def test_one_column_of_decimal_commas():
    assert read_table("mass\n1,5\n2,25\n7,5\n", sep=";").features.tolist() == [
        [1.5],
        [2.25],
        [7.5],
    ]
    with pytest.raises(InputError, match="--sep"):
        read_table("mass\n1,5\n2,25\n7,5\n")
