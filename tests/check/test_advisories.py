"""Which set-ups an advisory affects, and a catalogue that the user supplies."""

import pytest

from kvfence.catalog.advisories import built_in
from kvfence.check.catalogue import read_catalogue
from kvfence.check.facts import Unresolved
from tests.check.captures import FOLDER
from tests.check.inventories import sglang, vllm, worst
from tests.cli.conftest import kvfence  # noqa: F401

SAMPLE = FOLDER.parent / "formats" / "advisories-1.toml"
MORI = {"disaggregation_transfer_backend": "mori"}
STAGES = {"pipeline_parallel_size": "2"}


def connector(name):
    return {"kv_transfer_config": {"kv_connector": name}}


@pytest.mark.parametrize(
    ("advisory", "affected", "spared"),
    [
        ("2026-112267", sglang("decode", "0.5.22"), sglang("single", "0.5.22")),
        ("2026-150648", sglang("prefill", "1.0.0", **MORI), sglang("prefill", "1.0.1", **MORI)),
        ("2026-150648", sglang("prefill", "0.5.9", **MORI), sglang("prefill", "0.5.9")),
        ("2026-150648", sglang("decode", **MORI), sglang("single", **MORI)),
        (
            "2026-140260",
            sglang(speculative_algorithm="ngram"),
            sglang(speculative_algorithm="EAGLE"),
        ),
        ("2026-137477", vllm(version="0.16.0", **STAGES), vllm(version="0.21.0", **STAGES)),
        ("2026-137477", vllm(version="0.20.2", **STAGES), vllm(version="0.20.2")),
        (
            "2026-137477",
            vllm(version="0.20.0", async_scheduling=None, **STAGES),
            vllm(version="0.20.0", async_scheduling=False, **STAGES),
        ),
        ("2026-93840", vllm(version="0.28.0"), vllm(version="0.29.0")),
        ("2026-100647", vllm(version="0.28.0"), vllm(version="0.29.0")),
        (
            "2026-144770",
            vllm(speculative_config={"method": "suffix"}),
            vllm(speculative_config={"method": "eagle"}),
        ),
        ("2026-73558", vllm(version="0.26.0"), vllm(version="0.27.0")),
        (
            "2026-53923",
            vllm(version="0.23.0", model="o/m-GGUF:Q4"),
            vllm(version="0.23.0", model="m"),
        ),
        (
            "2026-115912",
            vllm(version="0.31.0", mm_processor_cache_type="shm"),
            vllm(version="0.31.0"),
        ),
        *(
            (id, vllm(version=number, **connector(name)), vllm(version=number))
            for id, number, name in [
                ("2026-144769", "0.35.0", "MoRIIOConnector"),
                ("2026-144769", "0.36.0", "MoRIIOConnector"),
                ("2026-116176", "0.23.0", "P2pNcclConnector"),
                ("2026-105756", "0.29.0", "LMCacheMPConnector"),
                ("2025-47277", "0.8.4", "PyNcclConnector"),
                ("2025-32444", "0.8.4", "MooncakeConnector"),
            ]
        ),
    ],
)
def test_an_advisory_needs_its_set_up(advisory, affected, spared):
    assert f"CVE-{advisory}" in worst("engine-advisory", affected).evidence["advisories"]
    assert advisory not in repr(worst("engine-advisory", spared))


@pytest.mark.parametrize(
    "node",
    [
        sglang(speculative_algorithm=Unresolved("a variable")),
        sglang("prefill", more={"all_flags": False}),
        vllm(version="0.31.0", more={"all_flags": False}),
    ],
)
def test_an_unknown_set_up_is_no_pass(node):
    assert worst("engine-advisory", node).verdict == "inconclusive"


@pytest.mark.parametrize("release", ["1.0.1", "1.2.0"])
def test_no_upgrade_is_named_for_a_fault_with_no_fix(release):
    found = worst("engine-advisory", sglang(version=release, speculative_algorithm="NGRAM"))
    assert (found.verdict, found.evidence["fixed"]) == ("fail", "")
    assert "Upgrade" not in found.remedy


@pytest.fixture
def check(kvfence, tmp_path):  # noqa: F811
    def run(release, catalogue=None, flags=""):
        (tmp_path / "serve.sh").write_text(f"vllm serve org/model {flags}\n")
        more = []
        if catalogue is not None:
            (tmp_path / "ours.toml").write_text(catalogue)
            more = ["--advisories", tmp_path / "ours.toml"]
        return kvfence("check", tmp_path, f"--engine-version={release}", "--format=json", *more)

    return run


def finding(result):
    return next(f for f in result.json["findings"] if f["id"] == "engine-advisory")


def dated(date, old="", new=""):
    return SAMPLE.read_text().replace("2027-02-01", date).replace(old, new)


def test_the_report_gives_the_catalogues_date(check):
    result = check("0.35.0")
    assert result.json["target"]["advisories"]["date"] == str(built_in().date)
    assert str(built_in().date) in finding(result)["summary"]
    assert str(built_in().date) in finding(check("0.26.0"))["remedy"]


def test_the_catalogue_ends_at_vllm_0_36_0(check):
    verdicts = [finding(check(release))["verdict"] for release in ("0.36.0", "0.36.1")]
    assert verdicts == ["pass", "inconclusive"]


def test_a_catalogue_of_version_1():
    assert read_catalogue(SAMPLE).advisories[-1].releases == (
        "vllm from 0.34.0 before 0.36.0 with --pipeline-parallel-size above 1"
    )


def test_a_newer_catalogue_adds_advisories_and_releases(check):
    newer = dated("2999-01-01", 'vllm = "0.36.0"', 'vllm = "0.37.0"')
    assert finding(check("0.35.0", newer, "-pp 2"))["evidence"]["advisories"] == ["EXAMPLE-1"]
    assert "CVE-2026-73558" in finding(check("0.26.0", newer))["summary"]
    assert finding(check("0.38.0", newer))["verdict"] == "inconclusive"
    result = check("0.37.0", newer, "-pp 2")
    assert finding(result)["verdict"] == "pass"
    assert result.json["target"]["advisories"]["date"] == "2999-01-01"


def test_only_a_newer_catalogue_restates_an_advisory_and_the_report_says_so(check):
    newer, older = (
        dated(day, "EXAMPLE-1", "CVE-2026-73558") for day in ("2999-01-01", "2020-01-01")
    )
    found = finding(check("0.26.0", newer))
    assert "CVE-2026-73558" not in found["evidence"]["advisories"]
    assert "restates CVE-2026-73558" in found["summary"]
    assert "CVE-2026-73558" in finding(check("0.26.0", older))["evidence"]["advisories"]
    assert (
        finding(check("0.37.0", older.replace('"0.36.0"', '"0.37.0"')))["verdict"] == "inconclusive"
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("version = 1", "version = 2", "only `version = 1`"),
        ("version = 1", "", "`version`"),
        ("date = 2999-01-01", "", "`date`"),
        ('before = "0.36.0"', 'before = "latest"', "a release is a number"),
        ('vllm = "0.36.0"', 'vllm = "soon"', "a release is a number"),
        ('since = "0.34.0"', 'since = "0.40.0"', "earlier release"),
        ("above", "over", "unknown field `over`"),
        ('["pipeline_parallel_size"]', '["--pipeline-parallel-size"]', "write a flag as"),
        ("EXAMPLE-1", "a\\u001b[2J", "advisory[0].id"),
        ("[[advisory]]", "[[advisory", "line"),
    ],
)
def test_a_bad_catalogue_is_refused(check, old, new, named):
    result = check("0.35.0", dated("2999-01-01", old, new))
    assert (result.status, result.out) == (2, "")
    assert named in " ".join(result.err.split())


def test_explain_shows_a_users_advisory_as_text(kvfence, tmp_path):  # noqa: F811
    path = tmp_path / "ours.toml"
    path.write_text(dated("2999-01-01", "invented", "[a](http://b) **c** <i>\\u001b[2J"))
    for arguments in (["example-1"], []):
        out = kvfence("explain", *arguments, "--advisories", path).out
        assert "[a](http://b) **c** <i>" in out
        assert "\x1b[2J" not in out
