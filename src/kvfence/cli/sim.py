"""`kvfence sim`: serve the simulator."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from kvfence.environment import secret
from kvfence.errors import InputError, cannot_listen

if TYPE_CHECKING:
    from kvfence.sim import SimConfig


def sim(
    context: typer.Context,
    port: Annotated[int, Option(help="Port to listen on; 0 takes a free one.")] = 8000,
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    fault: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Switch on a fault from --list-faults. Repeatable."),
    ] = None,
    list_faults: Annotated[bool, Option("--list-faults", help="List the faults and exit.")] = False,
    guard: Annotated[
        bool,
        Option(
            help="Keep prefill's faults, but run a sound decode and router that know its limit."
        ),
    ] = False,
    seed: Annotated[int, Option(help="Seed for the model's choices.")] = 0,
    context_length: Annotated[int, Option(help="Most tokens of prompt and reply.")] = 2048,
    prefill_pool: Annotated[
        int | None,
        Option(
            help="Tokens in the prefill pool.",
            show_default="twice the context; a quarter with stale-pages, hang or truncate",
        ),
    ] = None,
    decode_pool: Annotated[
        int | None,
        Option(help="Tokens in the decode pool.", show_default="the context and four pages"),
    ] = None,
    page_size: Annotated[int, Option(help="Tokens in a page.")] = 16,
    key_env: Annotated[
        list[str] | None,
        Option(metavar="VAR", help="Variable that holds one account's API key. Repeatable."),
    ] = None,
    organisation: Annotated[
        list[str] | None,
        Option(metavar="VAR=NAME", help="Put a --key-env account in an organisation. Repeatable."),
    ] = None,
    route: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Serve only this route: completions, chat, responses, messages or embeddings. "
            "Repeatable.",
            show_default="all five",
        ),
    ] = None,
    salt_dropped_on: Annotated[
        list[str] | None,
        Option(
            metavar="ROUTE",
            help="A route on which salt-dropped loses the salt. Repeatable.",
            show_default="chat",
        ),
    ] = None,
    advertise_context: Annotated[bool, Option(help="Give max_model_len in /v1/models.")] = True,
    tokenize: Annotated[bool, Option(help="Serve /tokenize.")] = True,
    server_info: Annotated[bool, Option(help="Serve /server_info, with the true limit.")] = True,
    report_cached_tokens: Annotated[bool, Option(help="Give cached_tokens in usage.")] = True,
    prefill_seconds_per_token: Annotated[
        float, Option(help="Time for each prompt token that is not cached.")
    ] = 5e-6,
    decode_seconds_per_token: Annotated[
        float | None,
        Option(
            help="Time between generated tokens.",
            show_default="0; 0.002 with late-write, 0.02 with abort-residue",
        ),
    ] = None,
    attention_window: Annotated[
        int | None, Option(metavar="N", help="A weak model that sees only the last N tokens.")
    ] = None,
    forget_above: Annotated[
        int | None, Option(metavar="N", help="A weak model that ignores any prompt over N tokens.")
    ] = None,
    smallest_prefix: Annotated[int, Option(metavar="N", help="No cache hit under N tokens.")] = 0,
    whole_prompt_only: Annotated[bool, Option(help="A cache hit needs an exact replay.")] = False,
    server_time_header: Annotated[
        bool, Option(help="Send openai-processing-ms on replies that are not streamed.")
    ] = False,
    multimodal: Annotated[bool, Option(help="Take images on chat.")] = False,
    restamp_replies: Annotated[bool, Option(help="Give a replayed reply a fresh id.")] = False,
    tier_delay: Annotated[
        float, Option(metavar="SECONDS", help="Time until a late tier or a late reply is written.")
    ] = 2.0,
    store_only_greedy: Annotated[
        bool, Option(help="Store only replies made at temperature 0.")
    ] = False,
    error_rate: Annotated[
        float, Option(metavar="P", help="Share of requests that get a passing error or are cut.")
    ] = 0.0,
    close_after_stream: Annotated[
        bool, Option(help="Close the connection after each stream, without saying so.")
    ] = False,
    reasoning_tokens: Annotated[
        int, Option(metavar="N", help="A model that reasons for N tokens before it answers.")
    ] = 0,
    own_models: Annotated[bool, Option(help="Give each account a model of its own.")] = False,
    tokens_per_minute: Annotated[
        int | None, Option(metavar="N", help="Prompt tokens that an account may send a minute.")
    ] = None,
) -> None:
    """Serve a simulator of a disaggregated engine, sound or with the faults that you choose."""
    # Imported here so that --help does not load aiohttp.
    import asyncio

    from kvfence.sim import Fault, Route, SimConfig

    if list_faults:
        typer.echo("\n".join(f"{each:<20}{each.effect}" for each in Fault))
        return
    if not 0 <= port <= 65535:
        raise InputError(f"port must be from 0 to 65535, not {port}")
    if not host:
        raise InputError("host must not be empty")
    # An option that is named after a setting is that setting.
    settings = {name: value for name, value in context.params.items() if hasattr(SimConfig, name)}
    try:
        settings.update(
            faults=fault or (),
            keys=_read_keys(key_env or []),
            organisations=_read_organisations(organisation or [], key_env or []),
            routes=route or Route,
            salt_dropped_on=salt_dropped_on or [Route.CHAT],
        )
        config = SimConfig(**settings)
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        asyncio.run(_serve(config, host, port))
    except (OSError, UnicodeError) as error:  # a malformed host name raises UnicodeError
        raise cannot_listen(f"{host}:{port}", error) from None


def _read_keys(variables: list[str]) -> dict[str, str]:
    """Map each key to its account, which is named after its variable."""
    keys: dict[str, str] = {}
    for variable in variables:
        key = secret(variable)
        if key in keys:
            raise InputError(f"{keys[key]} and {variable} hold the same key")
        keys[key] = variable
    return keys


def _read_organisations(pairs: list[str], accounts: list[str]) -> dict[str, str]:
    organisations: dict[str, str] = {}
    for pair in pairs:
        account, _, name = pair.partition("=")
        if account not in accounts or not name:
            raise InputError("--organisation takes VAR=NAME, where VAR is given to --key-env too")
        if organisations.setdefault(account, name) != name:
            raise InputError(f"{account} is in two organisations")
    return organisations


async def _serve(config: "SimConfig", host: str, port: int) -> None:
    import asyncio
    import signal

    from kvfence.sim import running

    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with running(config, host=host, port=port) as simulator:
        typer.echo(simulator.url)  # alone on standard output, for scripts
        typer.echo(
            f"Simulator: context {config.context_length}, prefill pool {config.prefill_capacity}, "
            f"decode pool {config.decode_capacity}, "
            f"faults: {', '.join(sorted(config.faults)) or 'none'}"
            f"{', guarded' if config.guard else ''}. Ctrl-C stops it.",
            err=True,
        )
        await stop.wait()
