"""Outcomes as one self-contained page, with no script."""

import html
from collections.abc import Iterable, Sequence

from qfuse._base.errors import printable
from qfuse._cli import table
from qfuse._tools.measure.outcome import Outcome

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --ours: #1f7a5c; --other: #7d8794; --bad: #c8452f }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, li, p, summary { overflow-wrap: anywhere }
h1 { font-size: 1.4rem }
h2 { font-size: 1.1rem; border-top: 1px solid var(--line); margin-top: 2rem; padding-top: 1rem }
.chart { display: grid; grid-template-columns: max-content 1fr max-content; gap: .3rem .8rem }
.track { border-right: 1px solid var(--line); position: relative }
.bar { background: var(--other); height: 100%; min-width: 1px }
.bar.ours { background: var(--ours) }
.limit { border-left: 2px dashed; inset-block: -.15rem; position: absolute }
.caption { font-size: .85rem; opacity: .75 }
.bad { color: var(--bad) }
.wide, pre { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { border-bottom: 1px solid var(--line); padding: .3rem .6rem; white-space: nowrap }
th, td { text-align: right }
tr > :first-child { padding-left: 0; text-align: left }
pre { background: #8881; font-size: .8rem; max-height: 32rem; padding: .8rem }
summary { cursor: pointer }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(tag: str, text: str, kind: str = "") -> str:
    """The one way that text gets into the page."""
    escaped = html.escape("\n".join(map(printable, text.split("\n"))))
    return f"<{tag}{f' class={kind}' * bool(kind)}>{escaped}</{tag}>"


def _within(tag: str, parts: Iterable[str], attributes: str = "") -> str:
    return f"<{tag} {attributes}>".replace(" >", ">") + "".join(parts) + f"</{tag}>\n"


def _chart(outcome: Outcome) -> str:
    """Bars of speed, beside the speed of a copy."""
    limit = table.limit_seconds(outcome)
    bars = [(r.backend, r.seconds, r.identical) for r in outcome.results if r.seconds]
    if not (limit and bars):
        return ""
    quickest, parts = min(limit, *(seconds for _, seconds, _ in bars)), []
    mark = _within("div", [], f'class="limit" style="left: {quickest / limit:.2%}"')
    for name, seconds, identical in bars:
        kind = "bar ours" if name.startswith("qfuse") else "bar"
        bar = _within("div", [], f'class="{kind}" style="width: {quickest / seconds:.2%}"')
        label = f"{table.duration(seconds)}, {limit / seconds:.0%}" + ", differs" * (not identical)
        track = _within("div", [bar, mark], 'class="track"')
        parts += [_text("span", name), track, _text("span", label, "" if identical else "bad")]
    caption = f"Longer is faster. The dashed line is the copy limit: {table.duration(limit)}."
    return _within("div", parts, 'class="chart"') + _text("p", caption, "caption")


def _table(outcome: Outcome) -> str:
    rows = [_within("tr", (_text("th", heading) for heading in table.HEADINGS))]
    for result in outcome.results:
        rows.append(_within("tr", (_text("td", cell) for cell in table.cells(result, outcome))))
    return _within("div", [_within("table", rows)], 'class="wide"')


def _section(title: str, outcome: Outcome) -> Iterable[str]:
    yield _text("h2", title)
    if outcome.assumed:
        yield _within("ul", (_text("li", f"Assumed: {note}") for note in outcome.assumed))
    if outcome.error:
        yield _text("p", f"Can't run: {outcome.error}", "bad")
    if outcome.results:
        yield from (_chart(outcome), _table(outcome))
        yield from (_text("p", remark) for remark in table.remarks(outcome))
    if report := outcome.report:
        yield _within("details", [_text("summary", "qfuse's plan"), _text("pre", str(report))])
        for n, kernel in enumerate(report.kernels, 1):
            summary = _text("summary", f"Generated code of kernel {n} ({kernel.target})")
            yield _within("details", [summary, _text("pre", kernel.code)], "open" * (n == 1))


def render(name: str, sections: Sequence[tuple[str, Outcome]]) -> str:
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _text("title", f"qfuse: {name}"),
        _within("style", [_STYLE]),
    ]
    body = [_text("h1", f"qfuse: {name}"), *(_within("section", _section(*s)) for s in sections)]
    return "<!doctype html>\n" + _within(
        "html", [_within("head", head), _within("body", body)], 'lang="en"'
    )
