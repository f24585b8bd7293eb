"""An HTTP proxy that the user names. None is ever taken from the environment."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import Self

from yarl import URL

from kvfence.errors import InputError


@dataclass(frozen=True)
class Proxy:
    url: URL
    credentials: str | None = field(default=None, repr=False)  # USER:PASSWORD

    @classmethod
    def parse(cls, text: str, credentials: str | None = None) -> Self:
        try:
            url = URL(text.strip())
            usable = url.scheme in ("http", "https") and url.host and url.port
            (url.raw_host or "").encode("idna")
        except ValueError:
            usable = False
        # Neither is quoted back: either may hold a password.
        if usable and (url.user or url.password):
            raise InputError("--proxy holds a user or password: give them with --proxy-auth-env")
        if not usable or url.path_qs not in ("", "/") or url.fragment:
            raise InputError("--proxy must look like http://HOST:PORT")
        if credentials is not None and ":" not in credentials:
            raise InputError("the variable that --proxy-auth-env names must hold USER:PASSWORD")
        return cls(url, credentials)

    @property
    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": f"Basic {self._token}"} if self.credentials else {}

    @property
    def secrets(self) -> tuple[str, ...]:
        if not self.credentials:
            return ()
        return self._token, self.credentials, *self.credentials.split(":", 1)

    @property
    def _token(self) -> str:
        return b64encode((self.credentials or "").encode()).decode()
