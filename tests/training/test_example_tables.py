"""The examples read a CSV file as people save it, or name the cause of their doubt."""

import importlib
from argparse import ArgumentParser
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES / "classic")
    monkeypatch.syspath_prepend(EXAMPLES)

    def parsed(name, content, options):
        (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        module, parser = importlib.import_module(name), ArgumentParser()
        module.add_options(parser)
        arguments = parser.parse_args(options)
        arguments.data = tmp_path / "data.csv"
        return module, arguments

    return parsed


@pytest.fixture
def read(parsed):
    def read(content, *options):
        module, arguments = parsed("series_csv", content, ["--target", "y", *options])
        return module.read(arguments)

    return read


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("y,u\n1.5,3\n-2,4\n1e3,5\n", []),
        ('\ufeffnote, u ,y\r\n"a, b",3, 1.5\r\n,4,"-2"\r\n,5,1000\r\n\r\n,,\r\n', []),
        ("y;u\n1,5;3\n−2;4\n1.000;5\n", []),
        ("y;u\n1,5;3\n-2;4\n1000;5\n", ["--separator", ";", "--decimal", ","]),
        ("y\tu\n1.5 kg\t3\n-2 kg\t4\n1 000 kg\t5", []),
        ('y,u\n$1.50,3\n($2.00),4\n"$1,000.00",5\n', []),
        ("Report of y\nSource,here\n\nday,y,u\n,kg,%\n1,1.5,3\n\n2,-2,4\n,,\n3,1000,5\n", []),
        ("DAY,TIME,Y,U\n1,23,1.5,3\n1,24,-2,4\n2,25,1000,5\n", []),
        ("day,y,u\n1,1.5,3\n2,-2,4\n9,1000,5\n", ["--uneven"]),
        ("when,y,u\n01/02/2024,1.5,3\n01/03/2024,-2,4\n01/04/2024,1000,5\n", ["--time-format", "%d/%m/%Y"]),
        ("y,u,ä\n1.5,3,\n-2,4,\n1000,5,\n".encode("cp1252"), ["--encoding", "cp1252"]),
    ],
)
def test_a_file_is_read_in_any_of_its_usual_forms(read, content, options):
    assert read(content, "--inputs", "u", *options).to_numpy().tolist() == [[1.5, 3], [-2, 4], [1000, 5]]


@pytest.mark.parametrize(
    ("header", "times", "last"),
    [
        ("Month", "2023-11-01 2023-12-01 2024-01-01", "2024-01-01"),
        ("ds", "2023-11 2023-12 2024-01", "2024-01-01"),
        ("", "2024-01-31 2024-02-29 2024-03-31", "2024-03-31"),
        ("x", "20120131 20120201 20120202", "2012-02-02"),
        ("x", "30.01.2024 31.01.2024 01.02.2024", "2024-02-01"),
        ("x", "11/1/23 12/1/23 1/1/24", "2024-01-01"),
        ("x", "November_2023 December_2023 January_2024", "2024-01-01"),
        ("x", "2023Q3 2023Q4 2024Q1", "2024-01-01"),
        ("x", "1998 1999 2000", "2000"),
        ("x", "2024-03-31T01:00+01:00 2024-03-31T03:00+02:00 2024-03-31T04:00+02:00", "2024-03-31 02:00:00+00"),
        ("time", "9:59 10:00 10:01", "36060"),
        ("Year,Month", "2023,11 2023,12 2024,1", "2024-01-01"),
        ("month,year", "Nov,2023 Dec,2023 Jan,2024", "2024-01-01"),
        ("Year,Quarter", "2023,3 2023,4 2024,1", "2024-01-01"),
        ("year,month,day,hour", "2024,1,31,22 2024,1,31,23 2024,2,1,0", "2024-02-01"),
        ("Date,Time", "2024-01-31,23:00 2024-01-31,23:30 2024-02-01,00:00", "2024-02-01"),
        ("Date,Time", "31/01/2024,23:00:00 31/01/2024,23:30:00 01/02/2024,00:00:00", "2024-02-01"),
        ("Date,Time", "2024-01-31,9:00 2024-01-31,9:30 2024-01-31,10:00", "2024-01-31 10"),
        ("date,hour", "20240131,22 20240131,23 20240201,0", "2024-02-01"),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_a_time_column_is_known_by_its_values(read, header, times, last, direction):
    rows = [f"{time.replace('_', ' ')},{value}" for time, value in zip(times.split(), (5, 7, 6))]
    found = read("\n".join([f"{header},y", *rows[::direction]]))
    assert found["y"].tolist() == [5, 7, 6]
    assert str(found.index[-1]).startswith(last)


def test_weekends_are_no_gaps(read):
    assert len(read("date,y\n" + "".join(f"2024-01-{day:02},1\n" for day in (3, 4, 5, 8, 9, 10)))) == 6


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("y,u\n1,2\n,3\n4,5\n", [], "column 'y', line 3: '' is a gap"),
        ("y\n1\n\n2\n", [], "line 3: '' is a gap"),
        ("y\n1\nNaN\n2\n", [], "line 3: 'NaN' is not a finite number"),
        ("y\n1\n2 kWh\n", [], "line 3: '2 kWh' is not a finite number"),
        ("z,u\n1,2\n", [], r"no column 'y'. The header has \['z', 'u'\]"),
        ("y,y\n1,2\n", [], "2 columns are named 'y'"),
        ("y,u\n1,5,2,5\n", [], "line 2 has 4 cells, but the header has 2"),
        ("day;y\n1;926\n2;1.074\n3;1.112\n", [], "line 3.*'1.074' is ambiguous"),
        ("Monat;y\n01.2024;926\n02.2024;1.074\n", [], "'1.074' is ambiguous"),
        ("y;u\n1,5;2\n", ["--decimal", "."], "'1,5' is not a finite number with the decimal mark '.'"),
        ("y\n", [], "no rows"),
        ("1,2\n3,4\n", [], "has no header"),
        ("y,ä\n1,2\n".encode("cp1252"), [], "Pass --encoding"),
        ("y,u\n1,2\n".encode("utf-16"), [], "Pass --encoding"),
        ("day,y\n1,1\n2,1\n3,1\n5,1\n", [], "line 5: '5' follows a gap in time"),
        ("hour,y\n2,1\n3,1\n0,1\n1,1\n", [], "line 4: '0' is not later"),
        ("n,y\n4,1\n3,1\n2,1\n1,1\n", [], "'n' counts down"),
        ("n,ds,y\n1,2024-01-01,1\n2,2024-01-01,1\n3,2024-01-02,1\n", [], "repeats a time"),
        ("label,y\na,1\nb,1\nTotal,2\n", [], "'Total' marks a row that sums up"),
        ("y\n1\n2\n3\n4\n5\n15\n", [], "line 7: '15' is the sum of the rows above"),
        ("x,y\n2024-01-01,1\n2024-01-02,1\n,2\n", [], "line 4: '' is not a time"),
        ("x,y\n20240101,1\n20240102,1\n20240103,1\n,7\n", [], "line 5: '' is not a time"),
        ("date,y\n01/02/2024,1\n02/02/2024,1\n", [], "day or the month first"),
    ],
)
def test_a_doubtful_file_gets_a_message_that_names_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, *options)


@pytest.mark.parametrize("header", ["angle;Time (s)", "a;b"])
def test_the_physics_example_finds_its_columns_and_drops_no_row(parsed, header):
    rows = [f"{step % 3};{step},5" for step in range(9)]
    physics, options = parsed("physics", "\n".join([header, *rows]), [])
    t, u = physics.measurements(options)
    assert (t[:3].tolist(), u[:4].tolist()) == ([0.5, 1.5, 2.5], [0, 1, 2, 0])
    with pytest.raises(SystemExit, match="line 2: '#N/A' is not a finite number"):
        physics.measurements(parsed("physics", "\n".join([header, "#N/A;0", *rows]), [])[1])
