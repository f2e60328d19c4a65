"""An HTML page that needs no other file and runs no script. Whatever is put in it is text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from canter.analysis.plots import as_file

SIGNATURE = '<meta name="generator" content="canter report">'
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff;
       max-width: 1040px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #c9d1da; margin-top: 2.5rem }
p { color: #4a5764; margin: .4rem 0 }
img { max-width: 100%; display: block; margin: .6rem 0 }
div { overflow-x: auto; margin: .6rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { text-align: left; padding: .25rem .8rem; border-bottom: 1px solid #e3e8ee;
         vertical-align: top; max-width: 26rem }
th { background: #f1f4f8 }
.warning th { background: #fbe3d9 }
"""


class Page:
    def __init__(self, title: str, figure_format: str | None) -> None:
        self._title, self._format = title, figure_format
        self._parts = [f"<h1>{escape(title)}</h1>"]
        self.figures: dict[str, bytes] = {}  # by file name

    def heading(self, text: str, level: int = 3) -> None:
        self._parts.append(f"<h{level}>{escape(text)}</h{level}>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[Any]], warning: bool = False
    ) -> None:
        def line(tag: str, cells: Sequence[Any]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

        lines = "\n".join([line("th", header), *(line("td", row) for row in rows)])
        kind = ' class="warning"' * warning
        self._parts.append(f"<div><table{kind}>\n{lines}\n</table></div>")

    def figure(self, name: str, figure: Any, about: str) -> None:
        picture = as_file(figure)
        self.image(picture, "png", about, round(100 * figure.get_figwidth()))
        if self._format:
            as_asked = picture if self._format == "png" else as_file(figure, self._format)
            self.figures[f"{name}.{self._format}"] = as_asked

    def image(self, data: bytes, kind: str, about: str, width: int | None = None) -> None:
        source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        size = f' width="{width}"' if width else ""
        self._parts.append(f'<img alt="{escape(about)}"{size} src="{source}">')
        self.text(about)

    def html(self) -> bytes:
        rules = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        head = [
            f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{SIGNATURE}',
            f'<meta http-equiv="Content-Security-Policy" content="{rules}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(self._title)}</title>\n<style>{STYLE}</style>",
        ]
        return "\n".join([*head, *self._parts, "</html>\n"]).encode("utf-8", "replace")
