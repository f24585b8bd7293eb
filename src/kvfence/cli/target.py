"""What `audit` and `watch` share: the options that say what to audit and as whom, and signals."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvfence.environment import secret
from kvfence.errors import InputError
from kvfence.wire.messages import Route

if TYPE_CHECKING:
    from asyncio import Task

    from kvfence.audit.options import AuditOptions
    from kvfence.wire.proxy import Proxy


@dataclass(frozen=True)
class Target:
    url: Annotated[str, Argument(help="The endpoint, with or without /v1.")]
    model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="The model, if there are several. Or give one for each account."
        ),
    ] = None
    provider: Annotated[
        str | None, Option(metavar="NAME", help="A provider preset; by default it is recognised.")
    ] = None
    key_env: Annotated[
        list[str] | None,
        Option(metavar="VAR", help="Variable that holds one account's key. Give it twice."),
    ] = None
    salted: Annotated[
        bool, Option("--salted", help="Give each account a cache_salt, for an engine with no keys.")
    ] = False
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Accounts in TOML, with headers and body fields.")
    ] = None
    proxy: Annotated[
        str | None, Option(metavar="URL", help="Reach the endpoint through this HTTP proxy.")
    ] = None
    proxy_auth_env: Annotated[
        str | None, Option(metavar="VAR", help="Variable that holds the proxy's USER:PASSWORD.")
    ] = None
    probe: Annotated[
        list[str] | None, Option(metavar="ID", help="Run only this probe. Repeatable.")
    ] = None
    route: Annotated[list[Route] | None, Option(help="Audit only this route. Repeatable.")] = None
    context_length: Annotated[
        int | None, Option(metavar="N", help="The context length, in place of the advertised one.")
    ] = None
    pool_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Tokens that fill the KV pool, if far more than the context."),
    ] = None
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Time for one request.", show_default="60, more if long"),
    ] = None
    # The default of `AuditOptions`, repeated so that --help need not import the audit.
    alpha: Annotated[
        float, Option(metavar="P", help="False-alarm rate of each probe's timing tests.")
    ] = 1e-8
    cache_delay: Annotated[
        float,
        Option(
            metavar="SECONDS",
            envvar="KVFENCE_CACHE_DELAY",
            help="Read each cache again this long after writing, for a tier that fills late.",
        ),
    ] = 5.0
    stream: Annotated[bool, Option(help="Stream replies, which times the first token.")] = True

    def options(self, **others: Any) -> "AuditOptions":
        from kvfence.audit.accounts import load_accounts, with_models
        from kvfence.audit.options import AuditOptions
        from kvfence.wire.endpoint import Endpoint

        accounts = load_accounts(self.key_env or (), self.salted, self.config)
        models = self.model or []
        return AuditOptions(
            endpoint=Endpoint.parse(self.url),
            accounts=with_models(accounts, models) if len(models) > 1 else accounts,
            model=models[0] if len(models) == 1 else None,
            proxy=self._proxy(),
            provider=self.provider,
            probes=tuple(self.probe or ()),
            routes=tuple(dict.fromkeys(self.route or ())),
            context_length=self.context_length,
            pool_tokens=self.pool_tokens,
            timeout=self.timeout,
            alpha=self.alpha,
            cache_delay=self.cache_delay,
            salted=self.salted,
            stream=self.stream,
            **others,
        )

    def _proxy(self) -> "Proxy | None":
        from kvfence.wire.proxy import Proxy

        if self.proxy is None:
            if self.proxy_auth_env is not None:
                raise InputError("--proxy-auth-env needs --proxy")
            return None
        variable = self.proxy_auth_env
        return Proxy.parse(self.proxy, None if variable is None else secret(variable))


def takes_target(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Target` in place of the command's first parameter."""
    shared = signature(Target).parameters
    parameters = [*shared.values(), *list(signature(command).parameters.values())[1:]]

    @wraps(command)
    def run(**given: Any) -> None:
        target = Target(**{name: given.pop(name) for name in shared})
        command(target, **given)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def cancel_on_signal(task: "Task[Any]") -> None:
    import signal

    for signum in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # on Windows, asyncio.run cancels on Ctrl-C
            task.get_loop().add_signal_handler(signum, task.cancel)
