"""Tables of results, as text."""

from collections.abc import Sequence


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table with aligned columns. The first row is its header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        map(str.ljust, row, widths, strict=True)
        for row in (rows[0], ["-" * width for width in widths], *rows[1:])
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
