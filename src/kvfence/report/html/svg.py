"""The parts of a chart. They are data: only the template writes markup."""

import math
from dataclasses import dataclass

# Narrow enough that a phone shows the lettering at about its full size.
WIDTH = 360
RIGHT = WIDTH - 16
SIGNS = {
    "fail": "✕",
    "inconclusive": "?",
    "partial": "½",
    "pass": "✓",
    "skipped": "\N{EN DASH}",
    "waived": "~",
}

# Outlines around the origin, so that no meaning rests on colour.
_MARKS = {
    "circle": "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "square": "m-4-4h8v8h-8z",
    "cross": "m-4-4l8 8m0-8l-8 8",
    "up": "m0-5l5 9h-10z",
    "down": "m0 5l5-9h-10z",
    "diamond": "m0-5l5 5l-5 5l-5-5z",
    "plus": "m-5 0h10m-5-5v10",
}


@dataclass(frozen=True)
class Shape:
    tag: str
    attributes: dict[str, str]
    text: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    height: int
    shapes: list[Shape]
    alternative: list[str]


@dataclass(frozen=True)
class Scale:
    """From zero to a round number at or above `most`, laid between two coordinates."""

    most: float
    start: float
    end: float

    @property
    def ticks(self) -> list[float]:
        most = max(self.most, 1e-6)
        power = 10.0 ** math.floor(math.log10(most / 5))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= most)
        return [step * index for index in range(math.ceil(most / step) + 1)]

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * value / self.ticks[-1]


def text(x: float, y: float, words: str, look: str = "", turn: int = 0) -> Shape:
    place = f"translate({x:.1f} {y:.1f})" + (f" rotate({turn})" if turn else "")
    return Shape("text", {"transform": place, "class": look}, words)


def line(x1: float, y1: float, x2: float, y2: float, look: str) -> Shape:
    return Shape("path", {"d": f"M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}", "class": look})


def box(x: float, y: float, width: float, height: float, look: str) -> Shape:
    sizes = {"x": x, "y": y, "width": width, "height": height, "rx": 3}
    return Shape("rect", {key: f"{size:.1f}" for key, size in sizes.items()} | {"class": look})


def mark(x: float, y: float, outline: str, look: str) -> Shape:
    return Shape("path", {"d": f"M{x:.1f} {y:.1f}{_MARKS[outline]}", "class": f"mark {look}"})


def cut(words: str, most: int) -> str:
    return words if len(words) <= most else f"{words[: most - 1]}…"


def brief(number: float) -> str:
    return f"{number / 1000:g}k" if number >= 10_000 else f"{number:,g}"


def duration(seconds: float) -> str:
    return f"{seconds:,.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
