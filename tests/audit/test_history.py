import gzip
import json
from pathlib import Path
from random import Random

import pytest

from kvfence.audit.history import HistoryFile, read_history
from kvfence.audit.judge import judge
from kvfence.errors import InputError
from kvfence.findings import Cost, ExitStatus, Verdict

# The stored format is a promise: add a file for a new version, and never write this one again.
V1 = Path(__file__).parents[1] / "fixtures/formats/history-short-1.jsonl"
DATA = V1.read_bytes()
LINES = DATA.splitlines(keepends=True)


@pytest.fixture
def judged(tmp_path):
    def run(data):
        (tmp_path / "history").write_bytes(data)
        return judge(read_history(tmp_path / "history"))

    return run


def rewritten(change, **style):
    records = (change(json.loads(line)) for line in LINES)
    return "".join(json.dumps(record, **style) + "\n" for record in records).encode()


def test_version_1_still_opens_and_fails():
    findings = judge(read_history(V1)).findings
    assert {f.id: f.verdict for f in findings} == {
        "cross-canary": "fail",
        "length-boundary": "fail",
    }


def test_version_1_of_every_probe_opens_whole(judged):
    """From the simulator, which lost the scope of tool results."""
    report = judged(gzip.decompress((V1.parent / "history-1.jsonl.gz").read_bytes()))
    assert report.cost == Cost(313, 68_877, 2084)
    tested = [f for f in report.findings if f.verdict is not Verdict.SKIPPED]
    assert [f.verdict for f in tested] == [Verdict.FAIL] + [Verdict.PASS] * 6
    assert tested[0].evidence["leaks_by"] == ["a tool result"]


def test_what_is_written_is_read_back(tmp_path):
    history, file = read_history(V1), HistoryFile(tmp_path / "copy")
    file.sync(history)
    file.close()
    assert read_history(tmp_path / "copy").records == history.records


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(DATA.replace(b"\n", b"\r\n\r\n"), id="crlf"),
        pytest.param(DATA.decode().encode("utf-16"), id="utf-16"),
        pytest.param(DATA.rstrip(), id="no final newline"),
        pytest.param(rewritten(dict, sort_keys=True), id="sorted keys"),
        pytest.param(rewritten(lambda r: {k: r[k] for k in r if k != "crc"}), id="no checksums"),
    ],
)
def test_the_spelling_does_not_matter(judged, data):
    assert judged(data) == judged(DATA)


def test_a_cut_history_opens_and_never_passes(judged):
    ends = {at + 1 for at, byte in enumerate(DATA) if byte in b"}\n"}
    for end in ends | set(Random(0).sample(range(len(DATA)), 50)):
        if end >= len(LINES[0]):
            assert Verdict.PASS not in {f.verdict for f in judged(DATA[:end]).findings}


def test_any_lost_line_is_noticed(judged):
    for at in range(len(LINES) - 1):
        with pytest.raises(InputError):
            judged(b"".join(LINES[:at] + LINES[at + 1 :]))


def test_a_damaged_byte_is_noticed_or_changes_nothing(judged):
    random, sound = Random(0), judged(DATA)
    for _ in range(200):
        data = bytearray(DATA)
        data[random.randrange(len(DATA) - len(LINES[-1]) - len(LINES[-2]))] ^= (
            1 << random.randrange(8)
        )
        try:
            report = judged(data)
        except InputError:
            continue
        assert report == sound
    assert sound.exit_status is ExitStatus.FAILED


@pytest.mark.parametrize(
    ("data", "says"),
    [
        pytest.param(b"", "not a history", id="empty"),
        pytest.param(b'{"schema": 1, "findings": []}', "not a history", id="report"),
        pytest.param(b"\x1f\x8b\x08\xff", "not UTF-8", id="gzip"),
        pytest.param(DATA.replace(b'"version":1', b'"version":2'), "upgrade", id="newer"),
        pytest.param(DATA.replace(b'"version":1', b'"version":"1"'), "damaged", id="text version"),
        pytest.param(DATA + DATA, "second history", id="joined"),
        pytest.param(DATA + b'{"record":"novel"}\n', "damaged record", id="unknown record"),
        pytest.param(DATA.replace(b'"sightings"', b'"sighting"'), "checksum", id="renamed field"),
    ],
)
def test_another_file_is_refused(judged, data, says):
    with pytest.raises(InputError, match=says):
        judged(data)
