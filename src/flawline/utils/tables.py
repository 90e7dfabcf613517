"""Renders a table as plain text."""

import io
from collections.abc import Iterable, Sequence

_MAX_LINE_WIDTH = 10_000  # so that rich never wraps or shortens a name


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_column: int = -1) -> str:
    """Return `rows` as a plain table under `headers`. The column at `text_column` is left-aligned, the others right."""
    # Imported here, so that commands that print no table start without rich.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    # `Text` keeps brackets and colons in a class name from being read as markup or emoji codes.
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if index == text_column % len(headers) else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=_MAX_LINE_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
