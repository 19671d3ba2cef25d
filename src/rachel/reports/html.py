"""Self-contained HTML reports, with inline figures."""

import base64
import io
import warnings
from collections.abc import Iterable
from html import escape
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from rachel.core.files import PathLike, write_atomically
from rachel.reports import plots
from rachel.reports.summary import Summary, TableBlock, TextBlock


def write_report(path: PathLike, title: str, summary: Summary, figures: Iterable[Figure]) -> None:
    style = Path(__file__).with_name("report.css").read_text()
    body = "\n".join(
        _render_text(part) if isinstance(part, TextBlock) else _render_table(part) for part in summary.parts
    )
    write_atomically(
        path,
        f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{style}</style>
<h1>{escape(title)}</h1>
<main><section>{body}</section><aside>{"".join(map(_render_figure, figures))}</aside></main></html>
""",
    )


def _render_text(block: TextBlock) -> str:
    tag = "pre" if "\n" in block.text else "p"  # several lines are a board, whose columns must align
    return f'<{tag} class="{block.style}">{escape(block.text)}</{tag}>'


def _render_table(table: TableBlock) -> str:
    def render_row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(
            f'<{tag} class="{"text" if index < table.text_columns else "number"}">{escape(cell)}</{tag}>'
            for index, cell in enumerate(cells)
        )

    rows = "".join(render_row(cells, "td") for cells in table.rows)
    return f"<div><table>{render_row(table.header, 'th')}{rows}</table></div>"


def _render_figure(figure: Figure) -> str:
    content = io.BytesIO()
    # Text stays text, so that the browser's fonts can show any script.
    with matplotlib.rc_context(plots.STYLE | {"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", dpi=160, metadata={"Date": None})
    title = escape(" ".join(figure.axes[0].get_title(loc="left").split()))
    image = f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}">'
    if figure.get_figwidth() > plots.FIGURE_WIDTH:  # it takes a whole row, and scrolls instead of shrinking
        return f'<figure class="wide" style="--width: {figure.get_figwidth():.1f}in">{image}</figure>'
    return f"<figure>{image}</figure>"
