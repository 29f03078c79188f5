"""Read numbers from a CSV file as people save it, or say why not. A misread file's result looks like any other."""

import csv
import gzip
import re

import numpy as np
import pandas as pd

SEPARATORS = ";\t|,"  # The comma comes last, as it may be a decimal mark.
LINES_ABOVE = 50  # The most that may stand above the header.
WORD = r"(?![-+−(]?[.,]?\d)."
MISSING = r"(?i)#|(n/?a|nan|null|none|missing|-?inf\w*)$"
TOTAL = r"(?i)(grand |sub-?)?(totals?|sum|summe|gesamt|average|mean)\b"
# By the decimal mark. Thousands may be parted by the other mark, a space or an apostrophe.
NUMBER = {
    mark: rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, other in (".,", ",.")
}


def add_options(parser):
    group = parser.add_argument_group("the form of the CSV file, where it is in doubt")
    group.add_argument("--separator", help=r"between columns: for example ';' or '\t'")
    group.add_argument("--decimal", choices=".,", help="the decimal mark")
    group.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
    group.add_argument("--skip", type=int, default=0, help="how many lines to pass over at the top")


def refuse(cells, bad, fault):
    if bad.any():
        line, count = bad.idxmax(), f" ({bad.sum()} lines in all)" if bad.sum() > 1 else ""
        raise ValueError(f"column {cells.name!r}, line {line}{count}: {cells[line][:40]!r} {fault}")


class Table:
    """`cells` holds the text below the header, by line number. A line that holds `wanted` is the likeliest header."""

    def __init__(self, path, options, wanted=None):
        opener = gzip.open if str(path).lower().endswith(".gz") else open
        try:
            with opener(path, "rt", encoding=options.encoding) as file:
                lines = ["\n" if line.startswith("```") else line for line in file][options.skip :]
            if any("\0" in line for line in lines[:1]):
                raise UnicodeError("it holds zero bytes")
            separators = [options.separator.replace(r"\t", "\t")] if options.separator else SEPARATORS
            self.separator, above = _header_in(lines, separators, wanted)
            header, *rows = _split(lines[above:], self.separator)
        except UnicodeError as error:
            raise ValueError(
                f"it is not UTF-8 or the given encoding ({error}). Pass --encoding, such as cp1252 or utf-16"
            ) from None
        except (csv.Error, EOFError, LookupError, TypeError) as error:
            raise ValueError(f"it cannot be read as CSV: {error}") from None
        self.decimal, first, width = options.decimal, options.skip + above + 2, len(header)
        for line, row in enumerate(rows, first):
            if any(row[width:]):
                raise ValueError(
                    f"line {line} has {len(row)} cells, but the header has {width}. "
                    "Put numbers that hold a comma in quotes, or check --separator and --skip"
                )
        cells = pd.DataFrame([row[:width] + [""] * (width - len(row)) for row in rows], range(first, first + len(rows)))
        filled = (cells != "").any(axis=1)
        if not filled.any():
            raise ValueError("it has no rows below the header")
        # With one column, an empty line is an empty cell.
        cells = cells[filled] if sum(map(bool, header)) > 1 else cells.loc[filled.idxmax() : filled[::-1].idxmax()]
        units = cells.iloc[0][cells.iloc[0] != ""]
        if len(cells) > 1 and width > 1 and units.str.match(WORD).all() and not units.str.match(MISSING).any():
            print(f"Line {cells.index[0]} holds no number, and is taken for units.")
            cells = cells.iloc[1:]
        self.cells = cells.astype(str).set_axis([name.removeprefix("#").strip() for name in header], axis=1)
        for _, column in self.cells.items():
            totals = column.str.match(TOTAL)
            if totals.iloc[-1] and totals.mean() <= 0.5:
                refuse(column, totals, "marks a row that sums up the others. Remove it")

    def column(self, name):
        """Its cells. The case of the name counts only where two differ by it."""
        header = list(self.cells)
        found = [title for title in header if title == name] or [x for x in header if x.lower() == name.lower()]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {name!r}. Rename all but one")
        if not found:
            raise ValueError(
                f"there is no column {name!r}. The header has {header[:30]}. "
                "If that is not it, check --separator and --skip"
            )
        return self.cells[found[0]]

    def numbers(self, cells):
        """A column, or a part of one, as a Series of finite floats."""
        refuse(cells, cells == "", "is a gap. Fill it in")
        readings = {mark: as_numbers(cells, mark) for mark in self.decimal or ".,"}
        fitting = [mark for mark, values in readings.items() if values.notna().all()]
        if not fitting:
            mark = min(readings, key=lambda mark: readings[mark].isna().sum())
            refuse(
                cells,
                readings[mark].isna(),
                f"is not a finite number with the decimal mark {mark!r}. Correct it, or remove a row of notes",
            )
        values = readings[fitting[0] if len(fitting) == 1 else self._likelier_mark(cells, readings)]
        earlier = values.iloc[:-1]
        if len(earlier) > 4 and abs(earlier.sum()) > 2 * abs(earlier).max():
            total = np.isclose(values, earlier.sum(), rtol=1e-4, atol=0)
            refuse(cells, pd.Series(total, cells.index), "is the sum of the rows above. Remove the row of totals")
        return values

    def _likelier_mark(self, cells, readings):
        """1.074 may be a thousand and 74. Other columns may show which mark the file uses."""
        differs = readings["."] != readings[","]
        commas = cells.str.contains(",").any()
        if not differs.any() or (self.separator == "," and not commas):
            return "."
        marks = set()
        for _, column in self.cells.items():
            fitting = [mark for mark in ".," if as_numbers(column, mark).notna().all()]
            if len(fitting) == 1 and not column.str.fullmatch(r"\d\d?\.\d{4}|\d{4}\.\d\d?").all():  # Not months.
                marks.add(fitting[0])
        if len(marks) == 1:
            return marks.pop()
        if self.separator == "," and readings["."][~differs].abs().median() >= 100:  # As in 926 and "1,074".
            return "."
        if len(self.cells.columns) == 1 and differs.all() and not commas:  # Three decimals throughout.
            return "."
        return refuse(cells, differs, "is ambiguous: the mark may part thousands or decimals. Pass --decimal . or ,")


def as_numbers(cells, mark):
    """Floats, and NaN for what is not a number with this decimal mark."""
    text = cells.str.normalize("NFKC").str.replace("−", "-")
    # A unit or a currency is passed over only if every cell has the same.
    for pattern in (r"(?<=[\d)])\s*[^\d\s().,+-][^\d()]*(?=\)?$)", r"[$€£¥]\s*"):
        unit = re.search(pattern, text.iloc[0])
        if unit and (text.str.extract(f"({pattern})")[0] == unit[0]).all():
            text = text.str.replace(pattern, "", regex=True)
    text = text.str.replace(r"^\((.*)\)$|^(.*)-$", r"-\1\2", regex=True)  # As accountants write negative numbers.
    plain = text.str.replace(rf"[^-+\deE{mark}]", "", regex=True).str.replace(",", ".")
    values = plain.where(text.str.fullmatch(NUMBER[mark]), "nan").astype(float)
    return values.where(np.isfinite(values))


def _split(lines, separator):
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]


def _header_in(lines, separators, wanted):
    """The separator, and how many lines stand above the header, which is the first with the most words."""
    best, found = (False, 0), None
    for above, line in enumerate(lines[:LINES_ABOVE]):
        for separator in separators:
            words = [cell.lower() for cell in _split([line], separator)[0] if re.match(WORD, cell)]
            if (merit := (str(wanted).lower() in words, len(words))) > best:
                best, found = merit, (separator, above)
    if found is None:
        raise ValueError("it is empty, or has no header. Name the columns in its first line")
    return found
