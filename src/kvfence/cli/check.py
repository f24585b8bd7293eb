"""`kvfence check`: tell from logs, manifests and live nodes whether a deployment is exposed."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvfence.cli.output import (
    AdvisoriesOption,
    FailOnOption,
    Format,
    FormatOption,
    OutputOption,
    finish,
    require_writable,
)
from kvfence.cli.status import status_lines
from kvfence.errors import InputError
from kvfence.findings import Severity


def check(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="PATH_OR_URL...", help="Files, folders, nodes' URLs, or - for stdin."),
    ] = None,
    namespace: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Read this Kubernetes namespace through kubectl. Repeatable."),
    ] = None,
    context: Annotated[
        str | None, Option(metavar="NAME", help="The kubectl context for --namespace.")
    ] = None,
    engine_version: Annotated[
        list[str] | None,
        Option(
            metavar="V", help="For nodes that do not say: 0.5.23, or sglang=0.5.23. Repeatable."
        ),
    ] = None,
    salted: Annotated[
        bool, Option("--salted", help="Your own proxy gives each request its tenant's cache_salt.")
    ] = False,
    key_env: Annotated[
        str | None, Option(metavar="VAR", help="Variable that holds the key of the live nodes.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="Time for one request to a live node or cluster.")
    ] = 10.0,
    waivers: Annotated[
        Path | None, Option(metavar="FILE", help="Findings that you accept, until a date.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Compare capacity with this baseline.")
    ] = None,
    save_baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Save today's capacity as a baseline.")
    ] = None,
    advisories: AdvisoriesOption = None,
    fail_on: FailOnOption = Severity.INFO,
    form: FormatOption = Format.TERMINAL,
    output: OutputOption = None,
) -> None:
    """Tell from logs, manifests and live nodes whether a deployment is, or was, exposed."""
    from kvfence.check.run import CheckOptions, UnsavedBaselineError, run_check
    from kvfence.environment import secret

    if not 0 < timeout <= 3600:
        raise InputError(f"--timeout must be above 0 and at most 3,600, not {timeout}")
    if not (targets := targets or []) and not namespace:
        raise InputError("name a file, a folder or a node's URL, or give --namespace NAME")
    if context is not None and not namespace:
        raise InputError("--context needs --namespace")
    named = (*map(Path, targets), waivers, advisories)
    require_writable(output, inputs=(*named, baseline))
    require_writable(save_baseline, inputs=(*named, output))
    options = CheckOptions(
        targets=targets,
        engine_versions=engine_version or (),
        salted=salted,
        key=secret(key_env) if key_env else None,
        timeout=timeout,
        waivers=waivers,
        baseline=baseline,
        save_baseline=save_baseline,
        output=output,
        fail_on=fail_on,
        advisories=advisories,
        namespaces=namespace or (),
        context=context,
    )
    try:
        with status_lines("Reading the inputs") as status:
            report = run_check(options, status)
    except UnsavedBaselineError as error:
        finish(error.report, form, output, error)
    finish(report, form, output)
