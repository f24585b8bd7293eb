"""Latency against prompt length, and the timings of hits and misses."""

from itertools import groupby
from statistics import median

from kvfence.findings import Finding
from kvfence.report.html import svg
from kvfence.report.html.svg import RIGHT, WIDTH, Chart, Scale, Shape
from kvfence.report.merged import evidence

MAX_POINTS = 500
_UNCLEAR = ("unclear", "diamond", "inconclusive")
_OUTCOMES = {
    "answered": ("answered", "circle", "pass"),
    "refused": ("refused", "square", "skipped"),
    "no-content": ("content lost", "cross", "fail"),
    "truncated": ("truncated", "down", "fail"),
    "hung": ("hung", "up", "fail"),
    "error": ("error", "plus", "inconclusive"),
}


def lengths(finding: Finding) -> Chart | None:
    if not (rows := evidence.lengths(finding)[:MAX_POINTS]):
        return None
    left, top, bottom = 54, 22, 150
    context = evidence.read(finding.evidence.get("context_length"), int) or 0
    context = context if 0 < context <= 100 * rows[-1].tokens else 0
    x = Scale(max(rows[-1].tokens, context, 5), left, RIGHT - 6)
    y = Scale(max(row.seconds for row in rows), bottom, top)
    shapes = [svg.text((left + RIGHT) / 2, bottom + 31, "prompt tokens", "middle")]
    shapes += [svg.text(x(tick), bottom + 16, svg.brief(tick), "middle") for tick in x.ticks]
    for tick in y.ticks:
        shapes.append(svg.line(left, y(tick), x.end, y(tick), "grid"))
        shapes.append(svg.text(left - 6, y(tick) + 4, svg.duration(tick), "end"))
    if context:
        side = "end" if x(context) > WIDTH / 2 else ""
        shapes.append(svg.line(x(context), top - 6, x(context), bottom, "limit"))
        shapes.append(svg.text(x(context), top - 10, f"context {context:,}", side))
    looks = [_OUTCOMES.get(row.outcome, _UNCLEAR) for row in rows]
    for row, (_, outline, look) in zip(rows, looks, strict=True):
        shapes.append(svg.mark(x(row.tokens), y(row.seconds), outline, look))
    legend = list(dict.fromkeys(looks))
    for index, (name, outline, look) in enumerate(legend):
        across, down = left + 100 * (index % 3), bottom + 52 + 17 * (index // 3)
        shapes += [svg.mark(across, down - 4, outline, look), svg.text(across + 10, down, name)]
    spans = []
    for outcome, group in groupby(rows, key=lambda row: row.outcome):
        span = list(group)
        times = sorted(row.seconds for row in span)
        tokens = " to ".join(dict.fromkeys(f"{row.tokens:,}" for row in (span[0], span[-1])))
        seconds = " to ".join(dict.fromkeys(map(svg.duration, (times[0], times[-1]))))
        spans.append(f"{tokens} tokens: {_OUTCOMES.get(outcome, _UNCLEAR)[0]}, in {seconds}")
    caption = f"{finding.subject}. Every prompt should be answered or refused."
    height = bottom + 59 + 17 * ((len(legend) - 1) // 3)
    return Chart("Outcome and latency by prompt length", caption, height, shapes, spans)


def timings(finding: Finding) -> Chart | None:
    if not (timing := evidence.timing(finding)):
        return None
    strips = {
        "Sent before by the same account": [hit for hit, _ in timing.control_pairs],
        "Sent before by another account": [hit for hit, _ in timing.pairs],
        "Never sent before": [miss for _, miss in timing.pairs + timing.control_pairs],
    }
    strips = {name: times for name, times in strips.items() if times}
    x = Scale(max(map(max, strips.values())), 20, RIGHT - 6)
    bottom = 56 * len(strips) + 8
    shapes = [svg.text(x(tick), bottom + 10, svg.duration(tick), "middle") for tick in x.ticks]
    shapes.append(svg.text(WIDTH / 2, bottom + 25, "latency; the bar is the median", "middle"))
    lines = []
    for index, (name, times) in enumerate(strips.items()):
        look = finding.verdict.value if "another" in name else "skipped"
        shapes += _strip(56 * index + 16, name, times, x, look)
        lines.append(f"{name}: median {svg.duration(median(times))} of {len(times):,} timed")
    caption = f"{finding.subject}. Another account's prompt should be as slow as a new one."
    if finding.evidence.get("method") == "counts":
        caption += " The verdict rests on cached-token counts."
    return Chart("Hit and miss timings", caption, bottom + 30, shapes, lines)


def _strip(top: int, name: str, times: list[float], x: Scale, look: str) -> list[Shape]:
    middle = median(times)
    return [
        svg.text(x.start, top, name, "strong"),
        svg.text(x.end, top, svg.duration(middle), "end"),
        *(svg.line(x(tick), top + 6, x(tick), top + 38, "grid") for tick in x.ticks),
        *(
            svg.mark(x(time), top + 14 + index * 7 % 17, "circle", f"faint {look}")
            for index, time in enumerate(times[:MAX_POINTS])
        ),
        svg.line(x(middle), top + 6, x(middle), top + 38, "median"),
    ]
