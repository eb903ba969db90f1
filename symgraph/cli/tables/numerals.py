"""Numbers as people write them: with either decimal mark, in groups of three, as percentages and as money."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from symgraph.cli.tables.table import InputError

_FORMULA_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?", *_FORMULA_ERRORS}
_CURRENCY = r"(?:[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|kr\.?|zł|Kč)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+(\u2212]?)(?:(?P<before>{_CURRENCY})\s*(?P<late_sign>[-(\u2212]?))?"
    r"(?P<digits>\d(?:[\d.,'\u2019\s]*[\d.,])?|[.,]\d+)(?:[eE](?P<exponent>[-+]?\d+))?"
    rf"\s*(?P<after>%|{_CURRENCY})?(?P<close>\)?)"
)
_PLAIN = {
    mark: re.compile(rf"([1-9]\d{{0,2}}(['\u2019\s{group}]\d{{3}})+|\d*)(\{mark}\d*)?")
    for mark, group in [(".", ","), (",", ".")]
}
_DATE = re.compile(r"\d\d?\.\d\d?\.\d+")


def is_number(cell: str) -> bool:
    """Whether the cell is a number in some country's notation."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.strip().lower() not in MISSING


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark under which more of the cells are numbers; None if it makes no difference."""
    evidence: Counter[str] = Counter()
    doubtful: dict[str, str] = {}
    for number in filter(None, map(_NUMBER.fullmatch, cells)):
        marks = [mark for mark in ".," if _PLAIN[mark].fullmatch(number["digits"])]
        if len(marks) == 1:
            evidence[marks[0]] += 1
        elif marks and (written := re.search("[.,]", number["digits"])):
            if number["exponent"]:
                evidence[written[0]] += 1
            elif not (written[0] == "," and number["before"] in ("$", "£", "¥")):  # these have decimal points
                doubtful.setdefault(written[0], number[0])
    if evidence:
        return evidence.most_common(1)[0][0]
    if cell := doubtful.get(",", "") or (doubtful.get(".", "") if separator == ";" else ""):
        raise InputError(
            f"{cell!r} may have decimals or thousands: pass the decimal mark, --decimal , or --decimal ."
        )
    return "." if doubtful else None


def column_numbers(column: Any, decimal: str | None, is_required: bool) -> Any:
    """The series as floats, NaN where a cell is missing; None for a column of text."""
    if column.dtype.kind in "iuf":
        return column if column.dtype == "float32" else column.astype("float64")
    cells = column.dropna().astype(str).str.strip()
    cells = cells[~cells.str.lower().isin(MISSING)]
    counts = cells.value_counts(sort=False)
    numeric = [n for x, n in counts.items() if is_number(x.removesuffix("-")) and not _DATE.fullmatch(x)]
    if 2 * sum(numeric) <= len(cells) and not is_required:
        return None
    decimal = decimal or decimal_mark(counts.index, ",") or "."

    def refusal(cell: str, fault: str) -> InputError:
        row = (cells == cell).idxmax()
        return InputError(
            f"row {row}, column {column.name!r}: {cell!r} {fault} --drop-row {row}, "
            "or --ignore for the column"
        )

    values: dict[str, float] = {}
    examples: dict[str, str] = {}  # a cell in each unit
    for cell in counts.index:
        values[cell], unit = _value_and_unit(cell, decimal)
        if np.isnan(values[cell]):
            fault = f"is not a number with the decimal mark {decimal!r}"
            raise refusal(cell, f"{fault}. Correct it, or pass --decimal,")
        if values[cell]:
            examples.setdefault(unit, cell)
    if "%" not in examples:  # 7 beside $5 is an amount too, but beside 5% it may be 7% or 700%
        examples.pop("", None)
    if len(examples) > 1:
        first, other, *_ = examples.values()
        raise refusal(other, f"is not in the unit of {first!r}. Convert it, or pass")
    return cells.map(pd.Series(values, dtype="float64")).astype("float64").reindex(column.index)


def _value_and_unit(cell: str, decimal: str) -> tuple[float, str]:
    """5% is 0.05 and (5) is -5, as in a spreadsheet. The value is NaN if the cell is no number."""
    if not (number := _NUMBER.fullmatch(cell)) or not _PLAIN[decimal].fullmatch(number["digits"]):
        return np.nan, ""
    sign, unit = number["sign"] + (number["late_sign"] or ""), number["after"] or number["before"] or ""
    if len(sign) > 1 or (sign == "(") != bool(number["close"]):
        return np.nan, ""
    digits = re.sub(rf"[^\d{decimal}]", "", number["digits"]).replace(",", ".")
    exponent = int(number["exponent"] or 0) - (2 if unit == "%" else 0)
    return float(f"{'' if sign in ('', '+') else '-'}{digits}e{exponent}"), unit
