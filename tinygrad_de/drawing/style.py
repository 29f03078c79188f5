"""Colours, and the pieces of Graphviz's HTML labels.

The hues come from the palettes of Okabe and Ito and of Paul Tol, which colour-blind readers can tell apart. No meaning
rests on a colour alone: each also has a word, a shape or a kind of line.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

FONT = "Helvetica,Arial,sans-serif"
INK, FAINT, LINE = "#1A1A1A", "#5C6370", "#7A828C"
BLUE, VERMILION = "#0072B2", "#C44E00"
SHARED = ("#AA4499", "#0072B2", "#E69F00", "#117733", "#56B4E9", "#332288", "#999933", "#44AA99", "#882255")
"""For weights that are tied or shared. Red is left out: it means a dropped unit."""

ROLES = {  # The fill, the outline, and the legend's words.
    "input": ("#DDEEF9", BLUE, "input"),
    "variable": ("#FDF1CB", "#B98300", "requires a gradient"),
    "parameter": ("#FDF1CB", "#B98300", "parameter"),
    "buffer": ("#E9EBEE", LINE, "buffer"),
    "constant": ("#E9EBEE", LINE, "constant"),
    "operation": ("#FFFFFF", "#4A505A", "operation"),
    "module": ("#E1F3EC", "#008060", "module"),
    "update": ("#EBE8F6", "#5B4BA8", "training"),
    "kernel": ("#EBE8F6", "#5B4BA8", "fused kernel"),
}
LONGEST_TEXT = 100


def printable(text: str) -> str:
    """The text on one line and of bounded length, with control characters spelled out."""
    if len(text) > LONGEST_TEXT:
        text = f"{text[: LONGEST_TEXT // 2]}…{text[-LONGEST_TEXT // 2 + 1 :]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def font(text: str, size: float = 10, colour: str = INK, bold: bool = False) -> str:
    """Markup that shows any text literally."""
    # Graphviz expands backslashes even here, and its parser trips over "]" and over empty elements.
    markup = html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;") or " "
    return f'<font point-size="{size}" color="{colour}">{f"<b>{markup}</b>" if bold else markup}</font>'


def cell(content: str, **attributes: object) -> str:
    return "<td" + "".join(f' {name}="{value}"' for name, value in attributes.items()) + f">{content}</td>"


def table(rows: Iterable[str], spacing: int = 0, padding: int = 1) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellborder="0" cellspacing="{spacing}" cellpadding="{padding}">{body}</table>'


def swatch(fill: str, outline: str, border: int = 1) -> str:
    return cell(
        table([cell("", bgcolor=fill, color=outline, border=border, width=18, height=12, fixedsize="true")], padding=0)
    )


def caption(title: str) -> str:
    """The label of a picture's title, if it has one."""
    return f"<{font(title, 14, INK, bold=True)}>" if title else ""


def legend(entries: Sequence[tuple[str, str]], columns: int, remarks: Sequence[str] = ()) -> str:
    """A label from pairs of a sample, which is a cell, and its meaning. Each remark gets a line below."""
    cells = [sample + cell(font(f"{meaning}  ", 9, FAINT), align="left") for sample, meaning in entries]
    rows = ["".join(cells[start : start + columns]) for start in range(0, len(cells), columns)]
    lines = [cell(table([cell("", height=4), *rows], spacing=3, padding=0))]
    return f"<{table(lines + [cell(font(remark, 9, FAINT)) for remark in remarks], padding=0)}>"
