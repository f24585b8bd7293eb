"""`kvfence gateway`: a proxy that binds each request to its tenant."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvfence.errors import InputError
from kvfence.text import printable

gateway = typer.Typer()
_DEFAULT = Path("kvfence.toml")


def _say(text: str) -> None:
    typer.echo(f"kvfence gateway: {printable(text)}", err=True)


@gateway.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    config: Annotated[Path, Option(metavar="FILE", help="SIGHUP reads it again.")] = _DEFAULT,
) -> None:
    """Bind every request to its tenant, and admit only what fits."""
    if context.invoked_subcommand:
        context.obj = config
        return
    if sys.platform == "win32":
        raise InputError("the gateway runs on Linux and macOS")
    from kvfence.gateway.processes import run

    raise typer.Exit(run(config, _say))


@gateway.command()
def init(
    context: typer.Context,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write.", show_default=str(_DEFAULT))
    ] = None,
    upstream: Annotated[
        str, Option(metavar="URL", help="The engine or its router.")
    ] = "http://127.0.0.1:30000",
    tenant: Annotated[
        list[str] | None, Option(metavar="ID", help="Make a key for this tenant. Repeatable.")
    ] = None,
    node: Annotated[
        list[str] | None, Option(metavar="URL", help="A node behind the router. Repeatable.")
    ] = None,
    max_input_tokens: Annotated[
        int | None, Option(metavar="N", min=1, help="The longest prompt, if it cannot be learnt.")
    ] = None,
    tokenizer: Annotated[
        Path | None, Option(metavar="DIR", help="The model's tokenizer, if no server can count.")
    ] = None,
    salt_header: Annotated[
        str | None, Option(metavar="NAME", help="x-tenant-id, if the upstream is Dynamo.")
    ] = None,
) -> None:
    """Write a configuration and a secret, and print each tenant's new key."""
    from kvfence.gateway.forecast import forecast
    from kvfence.gateway.init import init as write

    path = config or context.obj
    tenants = tenant or ["tenant-a", "tenant-b"]
    keys = write(path, upstream, tenants, max_input_tokens, node or [], tokenizer, salt_header)
    for name, key in keys.items():
        typer.echo(f"{printable(name)}\t{key}")
    _say(f"wrote {path}. These keys are stored nowhere, so hand them out now.")
    # The default address is only a placeholder, where anything may be listening.
    source = context.get_parameter_source("upstream")
    for line in forecast(upstream if source and source.name != "DEFAULT" else None, node or []):
        _say(line)


@gateway.command()
def validate(
    context: typer.Context,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="What to check.", show_default=str(_DEFAULT))
    ] = None,
) -> None:
    """Check a configuration and the files and variables that it names, with no network."""
    from kvfence.gateway.config.validation import validate as check

    path = config or context.obj
    summary, warnings = check(path)
    for warning in warnings:
        _say(f"warning: {warning}")
    typer.echo(printable(f"{path} is valid: {summary}"))


@gateway.command()
def key() -> None:
    """Print a new key, and the hash that goes in a tenant's key_sha256."""
    from kvfence.gateway.init import new_key

    typer.echo("key\t{}\nsha256\t{}".format(*new_key()))
