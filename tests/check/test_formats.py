"""Files that users keep. The samples are frozen: every later release must still open them."""

from datetime import date

from kvfence.check.rules import RULES
from kvfence.check.run import CheckOptions, run_check
from kvfence.check.waivers import Waiver, read_waivers
from tests.check.captures import FOLDER

SAMPLES = FOLDER.parent / "formats"


def test_a_baseline_of_version_1():
    options = CheckOptions([str(FOLDER / "sglang-0.5.19")], baseline=SAMPLES / "baseline-1.json")
    drift = [f for f in run_check(options).findings if f.id == "capacity-drift"]
    assert {f.subject: f.verdict for f in drift} == {"prefill": "pass", "decode": "pass"}
    assert all("the 16 settings" in finding.summary for finding in drift)


def test_waivers_of_version_1():
    assert read_waivers(SAMPLES / "waivers-1.toml", RULES) == (
        Waiver("pool-below-context", "Staging has one tenant", date(2027, 3, 31), "staging-*"),
        Waiver("kv-canary", "No GPU here", date(2027, 1, 31)),
    )
