"""A profile as one HTML page. It has no script and loads nothing, and all of the user's text is escaped."""

from collections.abc import Iterator
from html import escape

from aioloader.observe.stats import COLUMNS, Stats, totals
from aioloader.observe.trace import CONSUMER, Span, Trace
from aioloader.observe.units import duration

_WIDTH = 4000  # steps of the timeline: spans closer than one are drawn together, which bounds the page's size
_MOST_ROWS = 16
_STYLE = """
:root { color-scheme: light dark; --work: #3b7dd8; --hot: #d9730d; --wait: #c94a5a; --faint: #8882 }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 16px; margin: 20px 0 6px }
h1, th:first-child, .advice, .timeline div { overflow-wrap: anywhere }
.advice { border-left: 4px solid var(--hot); background: var(--faint); padding: 10px 14px; font-size: 16px }
.stages { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: 3px 8px; text-align: right; border-bottom: 1px solid var(--faint) }
td { white-space: nowrap; font-variant-numeric: tabular-nums } th:first-child { text-align: left; min-width: 90px }
.bar { display: inline-block; width: 100px; height: 10px; margin-left: 6px; background: var(--faint) }
.bar i { display: block; height: 100%; background: var(--work) }
.timeline { display: grid; grid-template-columns: 150px minmax(0, 1fr); gap: 6px 10px; align-items: center }
svg { width: 100%; background: var(--faint); fill: var(--work) }
.hot { --work: var(--hot) } .wait { --work: var(--wait) } .axis { display: flex; justify-content: space-between }
"""


def render(title: str, stats: Stats, trace: Trace) -> str:
    headings = "".join(f"<th>{name}</th>" for name in ("stage", "load", *COLUMNS))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {escape(title)}</title><style>{_STYLE}</style></head>
<body><h1>Profile of {escape(title)}</h1><p>{totals(stats)}</p>
<p class="advice">{escape(stats.advice or "Nothing was loaded.")}</p>
<h2>Stages</h2><div class="stages"><table><tr>{headings}</tr>{"".join(_stages(stats))}</table></div>
<h2>Timeline</h2><div class="timeline">{"".join(_timeline(trace, stats.bottleneck))}</div>
</body></html>
"""


def _stages(stats: Stats) -> Iterator[str]:
    for stage in stats.stages:
        bar = f'{stage.load:.0%}<span class="bar"><i style="width: {stage.load:.0%}"></i></span>'
        cells = "".join(f"<td>{cell}</td>" for cell in (bar, *stage.cells()))
        yield f'<tr class="{"hot" * (stage.name == stats.bottleneck)}"><th>{escape(stage.name)}</th>{cells}</tr>\n'


def _timeline(trace: Trace, bottleneck: str | None) -> Iterator[str]:
    tracks = trace.rows()
    every = [row for rows in tracks.values() for row in rows]
    start = min((row[0].start for row in every), default=0.0) if trace.full else 0.0
    length = max(1e-6, max((row[-1].start + row[-1].seconds for row in every), default=0.0) - start)
    for track, rows in tracks.items():
        shown = rows[:_MOST_ROWS]
        label = "your loop waits" if track == CONSUMER else track[1]
        style = "wait" if track == CONSUMER else "hot" * (label == bottleneck)
        more = f" ({len(shown)} of {len(rows)} workers)" if len(rows) > len(shown) else ""
        outline = "".join(
            f"M{left} {10 * number + 1}h{right - left}v8H{left}z"
            for number, row in enumerate(shown)
            for left, right in _bars(row, start, length)
        )
        yield (
            f'<div>{escape(label)}{more}</div><svg class="{style}" role="img" aria-label="{escape(label)}" '
            f'height="{max(18, 7 * len(shown))}" viewBox="0 0 {_WIDTH} {10 * len(shown)}" preserveAspectRatio="none">'
            f'<path d="{outline}"/></svg>\n'
        )
    marks = [start + length * quarter / 4 for quarter in range(5)]
    yield f'<div></div><div class="axis">{"".join(f"<span>{duration(at) if at else 0}</span>" for at in marks)}</div>'


def _bars(row: list[Span], start: float, length: float) -> list[list[int]]:
    bars: list[list[int]] = []
    for span in row:
        left = int((span.start - start) / length * _WIDTH)
        right = max(left + 1, int((span.start + span.seconds - start) / length * _WIDTH))
        if bars and left <= bars[-1][1]:
            bars[-1][1] = max(bars[-1][1], right)
        else:
            bars.append([left, right])
    return bars
