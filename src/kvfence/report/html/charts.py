"""Which charts a result gets, the matrix of routes, and the pools."""

from collections.abc import Iterator, Sequence

from kvfence.findings import Finding, Report, Verdict, worst_first
from kvfence.report.html import plots, svg
from kvfence.report.html.svg import RIGHT, SIGNS, Chart
from kvfence.report.merged import evidence
from kvfence.report.saved import Run

MAX_ROWS = 12
MAX_ROUTES = 6


def charts_of(run: Run) -> list[Chart]:
    return [chart for chart in _charts(run) if chart]


def _charts(run: Run) -> Iterator[Chart | None]:
    if run.command == "audit":
        findings = worst_first(run.report.findings)
        # The routes mostly repeat one another, so each plot is of the worst that has data.
        for plot in (plots.lengths, plots.timings):
            yield next(filter(None, map(plot, findings)), None)
        yield _matrix(findings)
    yield _pools(run.report)


def _matrix(findings: Sequence[Finding]) -> Chart | None:
    if not findings:
        return None
    cells = {(f.id, f.subject): f.verdict.value for f in reversed(findings)}  # the worst stays
    probes = list(dict.fromkeys(f.id for f in findings))[:MAX_ROWS]
    routes = sorted(list(dict.fromkeys(f.subject for f in findings))[:MAX_ROUTES])
    left, pitch = 116, 24
    width = min(100, (RIGHT - 14 - left) / len(routes))
    slanted = width < 100
    top = 60 if slanted else 20
    shapes, lines = [], []
    for column, route in enumerate(routes):
        name = svg.cut(route.removeprefix("/v1/").replace("chat/completions", "chat"), 12)
        if slanted:
            shapes.append(svg.text(left + width * (column + 0.3), top - 5, name, turn=-40))
        else:
            shapes.append(svg.text(left + width * (column + 0.5), top - 6, name, "middle"))
    for row, probe in enumerate(probes):
        y = top + pitch * row
        verdicts = [cells.get((probe, route), "skipped") for route in routes]
        shapes.append(svg.text(left - 8, y + 15, svg.cut(probe, 17), "end strong"))
        for column, verdict in enumerate(verdicts):
            x = left + width * column
            shapes.append(svg.box(x, y, width - 3, pitch - 3, f"cell {verdict}"))
            shapes.append(svg.text(x + width / 2 - 1.5, y + 15, SIGNS[verdict], f"sign {verdict}"))
        said = (f"{route} {verdict}" for route, verdict in zip(routes, verdicts, strict=True))
        lines.append(f"{probe}: {', '.join(said)}")
    bottom = top + pitch * len(probes) + 18
    for x, key in zip((36, 94, 204, 270), Verdict, strict=True):
        shapes += [svg.text(x, bottom, SIGNS[key], f"sign {key}"), svg.text(x + 10, bottom, key)]
    caption = "Each probe's verdict on each route."
    if len(probes) * len(routes) < len(cells):
        caption += " Only the worst fit here: the findings have the rest."
    return Chart("Routes and probes", caption, bottom + 6, shapes, lines)


def _pools(report: Report) -> Chart | None:
    every = sorted(evidence.nodes(report), key=lambda n: n.pool_tokens / n.context_length)
    if not (nodes := every[:MAX_ROWS]):
        return None
    left, pitch = 8, 46
    # Each row has the context at one place, so a pool of a hundred contexts hides no short one.
    context = left + (RIGHT - left) * 2 / 3
    shapes, lines = [svg.text(context, pitch * len(nodes) + 16, "context", "middle")], []
    for row, node in enumerate(nodes):
        y, share = pitch * row + 16, node.pool_tokens / node.context_length
        sizes = f"{node.pool_tokens:,} / {node.context_length:,}"
        look, short = ("fail", ", too small") if share < 1 else ("skipped", "")
        shapes += [
            svg.text(left, y, svg.cut(node.name, 24), "strong"),
            svg.text(RIGHT, y, sizes + short, "end"),
            svg.box(left, y + 7, RIGHT - left, 16, "track"),
            svg.box(left, y + 7, (context - left) * min(share, 1.5), 16, f"bar {look}"),
            svg.line(context, y + 4, context, y + 27, "median"),
        ]
        lines.append(
            f"{node.name}: a pool of {node.pool_tokens:,} tokens"
            f" for a context of {node.context_length:,}{short}"
        )
    caption = "Pool / context, in tokens. A pool that ends before the line is too small."
    if len(every) > len(nodes):
        caption += f" These are the {len(nodes)} tightest of {len(every):,} nodes."
    return Chart("Each node's pool and context", caption, pitch * len(nodes) + 22, shapes, lines)
