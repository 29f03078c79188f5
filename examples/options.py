"""The command line that the network examples share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse(
    description: str, data: str, arguments: list[str] | None, more=None, **counts: int | None
) -> argparse.Namespace:
    """Read --data, --output, --device, each of `counts` and what `more(parser)` adds, and make the output folder."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for results (default: output)")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    for name, default in counts.items():
        parser.add_argument(
            f"--{name}", type=positive, default=default, help=f"default: {default or 'to suit the data'}"
        )
    if more is not None:
        more(parser)
    options = parser.parse_args(arguments)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output}: {error.strerror}")
    return options
