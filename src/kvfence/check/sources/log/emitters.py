"""Whose line it is, as far as its prefix or its record's fields say."""

import re
from collections.abc import Iterable
from typing import NamedTuple

TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)")
_POD = re.compile(r"pod(?:name)?$")
_CONTAINER = re.compile(r"container(?:name)?$")
_CLUSTER = re.compile(r"(?:namespace|cluster)(?:name)?$")
_PROCESS = re.compile(
    r"(?:host|hostname|instance|instanceid|logstream|loggroup|service|app|job|unit|identifier"
    r"|ident|containerid|filepath|logfile|tag|worker|node|task|taskid)(?:name)?$|^source$"
)
# What changes from one line of a process to the next: times, counters, levels, places in the code.
_CHANGING = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:T[\d:.,]+(?:Z|[+-][\d:]+)?)?|\d\d?:\d\d:\d\d[\d.,]*Z?"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec|UTC|[AP]M)\b"
    r"|(?<![\w-])(?i:trace|debug|info|notice|warn|warning|err|error|critical|stdout|stderr)(?![\w-])"
    r"|[\w./]{1,200}\.py(?::\d+)?|\b(?:sglang|vllm)\.[\w.]+|(?<![\w.-])\d+(?:\.\d+)?(?![\w.-])"
)
_WORD = re.compile(r"\w[\w./@-]+")
_STERN = re.compile(r"(?:(?:([a-z\d][\w.-]*) )?([a-z\d][\w.-]*) )([a-z\d][\w.-]*) ")
_PAIR = re.compile(r'(?<![\w.])([\w.]{1,100})="?([^\s",}]{1,253})')


class Emitter(NamedTuple):
    pod: str = ""
    part: str = ""  # the container
    scope: str = ""  # what else tells it from others: a namespace, a host, a stream

    def within(self, outer: "Emitter") -> "Emitter":
        """The emitter of a line that was wrapped twice."""
        if outer.pod:
            return outer
        if self.pod:
            return self
        return Emitter("", outer.part or self.part, f"{outer.scope} {self.scope}".strip())


def of_label(label: str) -> Emitter:
    """From kubectl's or Compose's prefix."""
    if label.startswith("[pod/"):
        return Emitter(*label[5:-2].split("/", 1))
    return Emitter(label.rstrip("| "))


def field_kind(name: str) -> re.Pattern[str] | None:
    """The pattern of a field's name, if the field says whose record it is."""
    plain = re.sub(r"[\W_]", "", name[-100:]).lower()
    return next(
        (kind for kind in (_POD, _CONTAINER, _CLUSTER, _PROCESS) if kind.search(plain)), None
    )


def of_fields(fields: Iterable[tuple[str, str]]) -> Emitter:
    """From a record's fields, under the names that collectors commonly give them."""
    named = [(field_kind(name), value[:253]) for name, value in sorted(fields)]

    def values(wanted: re.Pattern[str]) -> list[str]:
        return list(dict.fromkeys(value for kind, value in named if value and kind is wanted))

    pod, part = " ".join(values(_POD)), " ".join(values(_CONTAINER))
    return Emitter(pod, part, " ".join(values(_CLUSTER) + ([] if pod else values(_PROCESS))))


def of_prefix(prefix: str) -> Emitter:
    """From a prefix of any kind. Lines whose lasting words differ are kept apart."""
    labelled = of_fields(_PAIR.findall(prefix))
    lasting = _CHANGING.sub("", _PAIR.sub("", prefix))
    words = _WORD.findall(lasting)
    if not labelled.pod and (stern := _STERN.fullmatch(" ".join(lasting.split()) + " ")):
        return Emitter(stern[2], stern[3], stern[1] or "")
    return labelled.within(Emitter(scope=" ".join(words)[:500]))
