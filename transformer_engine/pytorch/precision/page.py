"""A precision report as one HTML page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from transformer_engine.pytorch.precision.result import HEADINGS, Results, label, percent

_DARKEST = 0.4  # every figure from this on has the same shade
_LEGEND = (0.0, 0.01, 0.03, 0.1, 0.2, _DARKEST)
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #1a1a1a; background: #fff }
p { max-width: 52em }
table { border-spacing: 0; margin: 1em 0; font-variant-numeric: tabular-nums }
thead { position: sticky; top: 0; background: #fff }
thead th { text-align: center }
th, td { padding: 2px 6px; white-space: nowrap }
td { text-align: right; min-width: 2.2em }
tbody th { text-align: left; font: 13px ui-monospace, monospace }
tbody tr:hover th { background: #eee }
.heat th[colspan], .heat td:nth-of-type(3n + 1) { border-left: 4px solid #fff }
"""
_EXPLANATION = (
    "Figures are in percent. <b>Error</b> is the relative error of a layer's output (y), input "
    "gradient (dx) and weight gradient (dw) when that layer alone is quantized. <b>Flushed</b> "
    "and <b>clipped</b> are the shares of its input (x), weight (w) and incoming gradient (dy) "
    "that the cast made zero, or that lay beyond their block's range. A dash marks what the batch "
    "did not reach."
)


def _cell(figure: float | None) -> str:
    if figure is None:
        return "<td>-</td>"
    # The root keeps FP8's few percent apart from zero.
    heat = 1.0 if math.isnan(figure) else math.sqrt(min(figure / _DARKEST, 1))
    lightness = round(100 - 68 * heat)
    ink = ";color:#fff" if lightness < 52 else ""
    shade = f"hsl({round(50 - 50 * heat)},85%,{lightness}%)"
    return f'<td style="background:{shade}{ink}">{percent(figure)}</td>'


def _header(recipes: Sequence[str]) -> str:
    kinds = "".join(f'<th colspan="3">{kind}</th>' for kind in HEADINGS)
    tensors = "".join(f"<th>{tensor}</th>" for each in HEADINGS.values() for tensor in each)
    names = "".join(f'<th colspan="9">{escape(recipe)}</th>' for recipe in recipes)
    rows = (f'<th rowspan="3">layer</th>{names}', kinds * len(recipes), tensors * len(recipes))
    return "".join(f"<tr>{row}</tr>" for row in rows)


def heat_map(title: str, recipes: Sequence[str], layers: Results) -> str:
    rows = []
    for name, by_recipe in layers.items():
        cells = "".join(_cell(figure) for recipe in recipes for figure in by_recipe[recipe])
        rows.append(f'<tr><th scope="row">{escape(label(name))}</th>{cells}</tr>')
    lines = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{escape(title)}</h1>\n<p>{_EXPLANATION}</p>",
        f"<table><tr>{''.join(map(_cell, _LEGEND))}</tr></table>",
        f'<table class="heat">\n<thead>{_header(recipes)}</thead>\n<tbody>',
        *rows,
        "</tbody>\n</table>\n</body>\n</html>\n",
    )
    # In ASCII the page survives whatever encoding it is written in.
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()
