"""The settings of the webhook."""

import base64
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from .checks import PolicyError, check_count, require


@dataclass(frozen=True, slots=True, kw_only=True)
class Webhook:
    """Where warnings and stops are posted. The address and the secret are never logged."""

    url: str = field(repr=False)
    secret: str | None = field(default=None, repr=False)
    """Signs each request, as Standard Webhooks describes: "whsec_", then base64."""
    trace_url: str | None = None
    """A link to a trace, with {trace_id} in it."""
    max_per_minute: int | None = 10

    def __post_init__(self) -> None:
        if not is_http(self.url):
            raise PolicyError("url must be an address that starts with http:// or https://")
        if (link := self.trace_url) is not None:
            is_link = is_http(link) and "{trace_id}" in link
            require(is_link, "trace_url", "an http(s) address with {trace_id} in it", link)
        check_count(self, "max_per_minute", optional=True)
        self._key()

    def _key(self) -> bytes | None:
        if self.secret is None:
            return None
        try:
            if key := base64.b64decode(self.secret.removeprefix("whsec_"), validate=True):
                return key
        except (AttributeError, TypeError, ValueError):
            pass
        raise PolicyError('secret must be "whsec_" and then base64, such as the output of: openssl rand -base64 32')


def is_http(url: object) -> bool:
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
