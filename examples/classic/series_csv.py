"""Read series from a CSV file, in order of time. The time column is known by its values, or else by its name."""

import calendar
import re
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.append(str(Path(__file__).parents[1]))
import csv_table
from csv_table import as_numbers, refuse

# Any of - / . , and space may stand between the parts.
DAYS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%d %b %Y", "%b %d %Y", "%d %b %y", "%Y %b %d"]
MONTHS = ["%Y %m", "%m %Y", "%b %Y", "%b %y", "%Y %b", "%YM%m"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
FORMATS = [day + clock for day in DAYS for clock in CLOCKS] + MONTHS
TIME_NAME = r"(?i)(date|datum|time|zeit|(t|ds|step|period|day|week|month|quarter|year|hour|jahr)s?\b)"
MONTH_NUMBERS = {name.lower(): str(number) for number, name in enumerate(calendar.month_abbr)}


def add_options(parser):
    group = parser.add_argument_group("your own data")
    group.add_argument("--data", help="a CSV file with a header line, and one row for each time step")
    group.add_argument("--target", help="the column to forecast")
    group.add_argument("--inputs", nargs="+", default=[], help="the columns of outside series")
    group.add_argument("--time", help="the column of times, or 'none' to take the rows as they come")
    group.add_argument("--time-format", help="of dates in that column, such as %%d.%%m.%%Y")
    group.add_argument("--uneven", action="store_true", help="accept uneven times, such as trading days")
    csv_table.add_options(parser)


def read(arguments):
    """A DataFrame of the target and the inputs, indexed by time. A ValueError names any fault.

    In the last rows the target may be NaN: they give the inputs' future.
    """
    table = csv_table.Table(arguments.data, arguments, arguments.target)
    if arguments.target is None:
        raise ValueError(f"pass --target to name a column. The header has {list(table.cells)[:30]}")
    target, *inputs = (table.column(name) for name in (arguments.target, *arguments.inputs))
    times = None if arguments.time == "none" else find_times(table, target.name, arguments)
    if times is None:
        print("There is no time column: each row is taken as the next step.")
        times = pd.Series(range(1, len(target) + 1), target.index, name="step")
    elif not times.index.is_monotonic_increasing:
        print(f"The rows were sorted by {times.name!r}, oldest first.")
    target = target[times.index]
    known = target[(target != "")[::-1].cummax()[::-1]] if inputs and (target != "").any() else target
    columns = [table.numbers(cells.sort_index()) for cells in (known, *inputs)]
    return pd.concat(columns, axis=1).reindex(times.index).set_axis(pd.Index(times))


def find_times(table, target, arguments):
    """The checked times in order, by line number, or None."""
    if arguments.time:
        columns = [table.column(arguments.time)]
    else:
        columns = [cells for name, cells in table.cells.items() if name != target]
    dated = [(cells, found) for cells in columns if (found := dates(cells, arguments.time_format))]
    joined = joined_parts(table.cells, dated)
    if not arguments.time:  # Such as the day of the export.
        columns, dated = [x for x in columns if x.nunique() > 1], [pair for pair in dated if pair[0].nunique() > 1]
    if joined is not None and not any(cells.is_unique for cells, _ in dated):
        dated.append((joined, dates(joined, arguments.time_format)))
    if dated:
        cells, readings = max(dated, key=lambda pair: pair[0].nunique())  # Beside a timestamp, a date repeats.
        return in_order(cells, readings or [pd.Series(pd.NaT, cells.index)], arguments)
    for cells in sorted(columns, key=lambda cells: (not re.match(TIME_NAME, cells.name), -cells.nunique())):
        values = max((as_numbers(cells, mark) for mark in table.decimal or ".,"), key=pd.Series.count)
        if cells.str.fullmatch(r"\d\d?:\d\d(:\d\d)?").all():  # Times of day, in seconds.
            values = pd.to_timedelta(cells.str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)).dt.total_seconds()
        steps = values.diff().iloc[1:]
        years = values.between(1500, 2200).all() and steps.abs().median() == 1 and values.is_unique
        if arguments.time or years or (re.match(TIME_NAME, cells.name) and values.count() > len(values) / 2):
            return in_order(cells, [values], arguments)
        if re.match("(?i)date|time", cells.name) and cells.str.contains(r"\d").all():
            refuse(cells, values.isna(), "is not a time in a known form. Pass --time-format, or --time none")
        if len(steps) > 2 and (steps < 0).all() and np.allclose(steps, steps.iloc[0], rtol=0.15):
            raise ValueError(
                f"column {cells.name!r} counts down. If it is the time, name it in --time; else --time none"
            )
    return None


def dates(cells, given_format):
    """The column under each format that reads most of it."""
    text, probe = cells, len(cells) // 2
    if given_format:
        formats = [given_format]
    elif cells.iloc[probe].isdigit():
        digits = cells.iloc[probe]
        formats = [DIGITS[len(digits)]] if len(digits) in DIGITS and digits[:2] in ("18", "19", "20") else []
    elif re.match(r"\d{4}-\d\d-\d\d(?!.*[AP]M)", cells.iloc[probe]):
        formats = ["ISO8601"]
    elif as_numbers(cells, ".").count() > len(cells) / 2 and not re.match(TIME_NAME, cells.name):
        formats = []
    else:
        text = cells.str.replace(r"(?i)^(\d{4})\W?Q([1-4])$|^Q([1-4])\W?(\d{4})$", _first_month, regex=True)
        text = text.str.replace(r"(?<=[A-Za-z]{3})[a-z]+", "", regex=True).str.replace(r"[-/., ]+", " ", regex=True)
        formats = [form for form in FORMATS if _fits(text.iloc[probe], form)]
    zoned = bool(cells.str.contains(r":[\d.]+ ?(?:Z|UTC|[-+]\d\d:?\d*)$").any())
    readings = [pd.to_datetime(text, format=form, errors="coerce", utc=zoned) for form in formats]
    # Plain numbers are dates only if all of them are.
    least = max(as_numbers(cells, ".").count(), len(cells) / 2)
    return [times for times in readings if times.count() >= least]


def _first_month(quarter):
    return f"{quarter[1] or quarter[4]} {3 * int(quarter[2] or quarter[3]) - 2}"


def _fits(text, form):
    with suppress(ValueError):
        return datetime.strptime(text, form)
    return False


def joined_parts(cells, dated):
    """One column of text from a year and a month, or a date and a time of day, and so on. None if there are none."""
    named = {name.lower(): column for name, column in cells.items()}
    parts = [dated[0][0]] if dated else []
    if not dated and "year" in named and ("month" in named or "quarter" in named):
        if "month" in named:
            parts = [named["year"], named["month"].map(lambda month: MONTH_NUMBERS.get(month[:3].lower(), month))]
            parts += [named["day"]] if "day" in named and named["day"].str.isdigit().any() else []
        else:
            parts = [named["year"], "Q" + named["quarter"].str.lstrip("Qq")]
    clocks = [x for x in named.values() if x.str.fullmatch(r"(?i)\d\d?:\d\d(:\d\d)?( [AP]M)?").mean() > 0.5]
    if not clocks and "hour" in named:
        clocks = [named["hour"].str.zfill(2) + ":" + (named["minute"].str.zfill(2) if "minute" in named else "00")]
        clocks[0].name = named["hour"].name
    parts += clocks[:1] if parts else []
    if len(parts) < 2:
        return None
    if parts[0].str.fullmatch(r"\d{8}").all():
        parts[0] = parts[0].str.replace(r"(\d{4})(\d\d)", r"\1-\2-", n=1, regex=True)
    return parts[0].str.cat(parts[1:], sep=" ").rename(" ".join(part.name for part in parts))


def in_order(cells, readings, arguments):
    """The one reading of a column, sorted, that gives each row a time of its own at even steps."""
    readings = [times.sort_values(kind="stable").rename(cells.name) for times in readings]
    readings.sort(key=lambda times: (times.isna().sum(), gaps(times).sum()))
    times = readings[0]
    refuse(cells, times.isna(), "is not a time like the others. Correct it, or pass --time-format or --time none")
    refuse(cells, times.duplicated(), "repeats a time. Keep one series, or pass another --time or --time none")
    if times.dtype.kind != "M" and not times.index.is_monotonic_decreasing:  # Hours and days may begin again.
        refuse(cells, times.sort_index().diff() < 0, "is not later than the line before. Sort the rows, or pass --time")
    for other in readings[1:]:
        if other.notna().all() and gaps(other).sum() == gaps(times).sum():
            refuse(
                cells,
                other.sort_index() != times.sort_index(),
                "may have the day or the month first. Pass --time-format",
            )
    if not arguments.uneven:
        refuse(cells, gaps(times), "follows a gap in time. Add the missing rows, or pass --uneven")
    return times


def frequency(times):
    return pd.DatetimeIndex(times.array, freq="infer").freq


def gaps(times):
    steps = times.diff()
    if times.dtype.kind == "M" and len(times) > 5 and times.notna().all() and frequency(times) == "B":
        return steps > steps.max()  # Weekdays.
    return steps > 1.25 * steps.min()  # Months differ by a ninth.


def following(index, count):
    """The `count` times after those of `index`. If those are uneven, steps counted from the last."""
    if index.dtype.kind == "M" and frequency(index):
        return pd.date_range(index[-1], periods=count + 1, freq=frequency(index), name=index.name)[1:]
    step = (index[-1] - index[0]) / (len(index) - 1)
    if index.dtype.kind != "M" and np.allclose(np.diff(index), step, rtol=0.02, atol=0):
        later = index[-1] + step * np.arange(1, count + 1)
        return pd.Index(pd.to_numeric(later.round(9), downcast="integer"), name=index.name)
    return pd.RangeIndex(1, count + 1, name="steps ahead")
