"""Where the gateway listens, and with which certificate."""

import re
import ssl
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from kvfence import text
from kvfence.errors import InputError
from kvfence.gateway.config.values import naming, resolve_path
from kvfence.gateway.settings import Tls

_LISTEN = re.compile(r"(?:\[([^\]]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


def parse_address(setting: str, value: str) -> tuple[str, int]:
    with suppress(ValueError):
        if (match := _LISTEN.fullmatch(value.strip())) and int(match[3]) < 2**16:
            if match[1]:
                IPv6Address(match[1])
            elif match[2].replace(".", "").isdigit():
                ip_address(match[2])
            return match[1] or match[2], int(match[3])
    raise InputError(f'{setting}: write a host and a port, as "127.0.0.1:8080" or "[::1]:8080"')


def resolve_tls(tls: Tls, folder: Path) -> tuple[Tls, ssl.SSLContext]:
    def no_prompt() -> NoReturn:
        raise InputError("tls.key_file: the key is encrypted; give it without a passphrase")

    files = {}
    for setting in ("cert_file", "key_file"):
        files[setting] = str(resolve_path(f"tls.{setting}", getattr(tls, setting), folder))
        with naming(f"tls.{setting}"), text.open_text(Path(files[setting])):
            pass
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(files["cert_file"], files["key_file"], no_prompt)
    except OSError:
        raise InputError(
            "tls.cert_file and tls.key_file are not a PEM certificate and its own key"
        ) from None
    return replace(tls, **files), context
