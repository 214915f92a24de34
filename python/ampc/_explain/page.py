"""The explanation as HTML that needs no other file, and no script."""

from collections.abc import Sequence
from html import escape

from ampc._explain.charts import exponent_chart, scale_chart
from ampc._explain.facts import Facts, Histogram
from ampc._explain.summary import actions_of, figures_of
from ampc._explain.tables import Table, tables_of

# Every rule is within one class, so that a notebook's own styles stay as they are.
_STYLE = """
.ampc{background:#fff;color:#1c2330;font:14px/1.45 system-ui,sans-serif;max-width:1120px;margin:auto;padding:20px}
.ampc h1{font-size:22px;margin:0 0 14px}
.ampc h2{font-size:16px;margin:26px 0 4px}
.ampc p{color:#525c6b;margin:0 0 8px}
.ampc ul{margin:0;padding-left:20px}
.ampc .figures{display:flex;flex-wrap:wrap;gap:12px}
.ampc .figures div{flex:1 1 180px;border:1px solid #dde2ea;border-radius:6px;padding:8px 14px;color:#525c6b}
.ampc .figures b{display:block;font-size:20px;color:#1c2330}
.ampc .scroll{max-height:300px;overflow:auto}
.ampc .chart{overflow-x:auto}
.ampc table{border-collapse:collapse;font-size:13px}
.ampc th{position:sticky;top:0;background:#f2f4f8}
.ampc th,.ampc td{text-align:left;padding:3px 10px;border-bottom:1px solid #e6e9ef;vertical-align:top}
.ampc .number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.ampc .stressed td{background:#fff1dc}
.ampc svg{width:100%;min-width:760px;height:auto;display:block}
.ampc text{font-size:11px;fill:#525c6b}
.ampc text.title{font-size:13px;font-weight:600;fill:#1c2330}
.ampc .grid{stroke:#e6e9ef}
.ampc .scale{fill:none;stroke:#1f5fbf;stroke-width:2}
.ampc .limit{stroke:#c92a2a;stroke-dasharray:3 2}
.ampc .top{stroke:#1c2330;stroke-width:2}
.ampc .skip{fill:#c92a2a;background:#c92a2a}
.ampc .narrow{fill:#1f5fbf;background:#1f5fbf}
.ampc .wide{fill:#d9730d;background:#d9730d}
.ampc .f16{fill:#dcf2e0;background:#dcf2e0}
.ampc .subnormal{fill:#fbf3cf;background:#fbf3cf}
.ampc .bf16{fill:#eceef2;background:#eceef2}
.ampc .key{white-space:nowrap;margin-right:14px}
.ampc .key i{display:inline-block;width:11px;height:11px;margin-right:5px;outline:1px solid #c5cbd6}
"""
_LEGEND = {
    "narrow": "stored in 16 bits",
    "wide": "stored in f32",
    "f16": "f16, up to 65504",
    "subnormal": "f16 loses digits",
    "bf16": "bf16 only, 2<sup>-126</sup> to 2<sup>128</sup>",
}


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str], kind: str = "") -> str:
        kinds = ("number" if column in table.numeric else "" for column in range(len(cells)))
        inner = "".join(f'<{tag} class="{k}">{escape(cell)}</{tag}>' for k, cell in zip(kinds, cells, strict=True))
        return f'<tr class="{kind}">{inner}</tr>'

    # The table scrolls, so what deserves a look comes first.
    order = sorted(range(len(table.rows)), key=lambda index: index not in table.stressed)
    body = "".join(row("td", table.rows[index], "stressed" * (index in table.stressed)) for index in order)
    grid = f"<table><thead>{row('th', table.headings)}</thead><tbody>{body}</tbody></table>"
    return f'<h2>{table.title}</h2><p>{escape(table.note)}</p><div class="scroll">{grid}</div>'


def _summary(facts: Facts) -> str:
    figures = "".join(
        f"<div>{label}<b>{escape(value)}</b>{escape(rest)}</div>" for label, value, rest in figures_of(facts)
    )
    actions = "".join(f"<li>{escape(action)}</li>" for action in actions_of(facts))
    advice = f"<h2>To act on</h2><ul>{actions}</ul>" if actions else "<h2>Nothing to act on</h2>"
    return f'<div class="figures">{figures}</div>{advice}'


def _history(facts: Facts) -> str:
    if not facts.marks:
        return ""
    key = '<p><span class="key"><i class="skip"></i>a skipped update</span></p>'
    return f'<h2>Loss scale</h2>{key}<div class="chart">{scale_chart(facts.marks, facts.calls)}</div>'


def _exponents(histograms: Sequence[Histogram] | str) -> str:
    if isinstance(histograms, str):
        return f"<h2>Exponents</h2><p>{escape(histograms)}</p>"
    if not histograms:
        return ""
    keys = "".join(f'<span class="key"><i class="{kind}"></i>{words}</span> ' for kind, words in _LEGEND.items())
    note = (
        "Each matrix op's result and its gradient, for one batch in fp32. A black tick is the largest element. "
        "The error is what the op's own rounding does to its result, measured in 16 bits on that batch."
    )
    return f'<h2>Exponents</h2><p>{note}</p><p>{keys}</p><div class="chart">{exponent_chart(histograms)}</div>'


def fragment(facts: Facts, histograms: Sequence[Histogram] | str) -> str:
    """The page's body. If there are no histograms, `histograms` is a string that says why."""
    tables = {table.title: _table(table) for table in tables_of(facts)}
    leading = [tables.pop(title, "") for title in ("Overflows", "Types")]
    parts = [_summary(facts), _history(facts), *leading, _exponents(histograms), *tables.values()]
    return f'<div class="ampc"><style>{_STYLE}</style><h1>{escape(facts.title)}</h1>{"".join(parts)}</div>'


def document(facts: Facts, histograms: Sequence[Histogram] | str) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    title, body = f"<title>{escape(facts.title)}</title>", fragment(facts, histograms)
    return f'<!doctype html>\n<html lang="en"><head>{head}{title}</head><body>{body}</body></html>\n'
