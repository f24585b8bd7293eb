"""The GitHub Action: its shell steps run here, with the real kvfence."""

import json
import os
import shutil
import sys
from datetime import date, timedelta
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import DEPLOY, ROOT, needs, parse, read_yaml, run, succeed

ACTION = read_yaml(ROOT / "action.yml")
STEPS = {step.get("name"): step for step in ACTION["runs"]["steps"]}
WORKFLOW = DEPLOY / "github/workflow.yml"


@pytest.fixture
def act(tmp_path):
    """Run kvfence as the action does, and give the job's status and the step's outputs."""
    (tmp_path / "kvfence").mkdir()
    (tmp_path / "kvfence/bin").symlink_to(Path(sys.executable).parent)
    record = tmp_path / "outputs"
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_ACTION_PATH": ROOT, "GITHUB_OUTPUT": record}

    def step(name, **variables):
        assert variables.keys() == STEPS[name]["env"].keys()
        env = {**os.environ, **runner, **variables}
        return run("bash", "-eo", "pipefail", "-c", STEPS[name]["run"], env=env, cwd=tmp_path)

    def act(command, arguments):
        record.write_text("")
        step("Run kvfence", COMMAND=command, ARGUMENTS=arguments)
        outputs = dict(line.split("=", 1) for line in record.read_text().splitlines())
        return step("Exit as kvfence did", STATUS=outputs.get("status", "")).returncode, outputs

    return act


def test_a_failure_gives_a_report_and_its_status_and_arguments_stay_text(act, tmp_path):
    name = "my $(touch expanded) *.yaml"
    shutil.copy(ROOT / "tests/fixtures/check/manifests/compose.yaml", tmp_path / name)
    status, outputs = act("check", f"\r\n  {name}\r\n--fail-on=high\r\n")
    assert status == 1
    assert json.loads(Path(outputs["sarif-file"]).read_text())["runs"][0]["results"]
    assert not (tmp_path / "expanded").exists()


def test_waived_findings_are_left_out_and_the_others_stay(act, tmp_path):
    def results(arguments):
        _, outputs = act("check", arguments)
        return json.loads(Path(outputs["sarif-file"]).read_text())["runs"][0]["results"]

    shutil.copy(ROOT / "tests/fixtures/check/manifests/compose.yaml", tmp_path)
    before = [result["ruleId"] for result in results("compose.yaml")]
    waived = before[0].partition("/")[0]
    (tmp_path / "waivers.toml").write_text(
        f'version = 1\n[[waiver]]\nid = "{waived}"\nsubject = "*"\nreason = "One tenant"\n'
        f"expires = {date.today() + timedelta(days=30)}\n"
    )
    after = [result["ruleId"] for result in results("compose.yaml\n--waivers=waivers.toml")]
    assert after
    assert sorted(after) == sorted(id for id in before if id.partition("/")[0] != waived)


@pytest.mark.parametrize(("report", "status", "kept"), [("{}", 0, 0), ("{}", 3, 3), ("", 1, 2)])
def test_a_status_is_kept_if_it_came_with_a_report(act, tmp_path, report, status, kept):
    program = tmp_path / "kvfence/bin/kvfence"
    program.parent.unlink()
    program.parent.mkdir()
    program.with_name("python").symlink_to(sys.executable)
    program.write_text(f'#!/usr/bin/env bash\nprintf "{report}" >"${{@: -1}}"\nexit {status}\n')
    program.chmod(0o700)
    ended, outputs = act("verify", "")
    assert (ended, outputs["status"], "sarif-file" in outputs) == (kept, str(kept), bool(report))


@pytest.mark.parametrize(
    ("command", "arguments"), [("check", "missing.yaml"), ("check", "--help"), ("demo", "")]
)
def test_no_report_is_never_a_pass(act, command, arguments):
    status, outputs = act(command, arguments)
    assert status == 2
    assert "sarif-file" not in outputs


def test_no_script_holds_an_expression():
    assert [name for name, step in STEPS.items() if "${{" in step.get("run", "")] == []


def test_the_examples_arguments_are_real():
    steps = read_yaml(WORKFLOW)["jobs"]["kvfence"]["steps"]
    check, audit = (
        parse([given.get("command", "check"), *given["arguments"].splitlines()])
        for step in steps
        if "arguments" in (given := step["with"])
    )
    assert list(check["targets"]) == ["manifests/"]
    assert list(audit["key_env"]) == list(steps[-1]["env"])


@needs("actionlint")
def test_actionlint_accepts_the_example_and_the_actions_steps(tmp_path):
    workflows = tmp_path / ".github/workflows"
    for folder in (workflows, tmp_path / ".git", tmp_path / ".kvfence"):
        folder.mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / ".kvfence")
    shutil.copy(WORKFLOW, workflows)
    # actionlint reads an action's inputs but not its steps, so they are given as a workflow's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    (workflows / "steps.yml").write_text(yaml.safe_dump(steps))
    assert succeed("actionlint", cwd=tmp_path) == ""
