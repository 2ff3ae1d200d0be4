"""The settings of the judge."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..checks import PolicyError, check_count, check_number, check_type
from ..webhook import is_http

KEY_VARIABLE = "LOOPGUARD_JUDGE_API_KEY"
_A_DAY = 86_400


@dataclass(frozen=True, slots=True, kw_only=True)
class Judge:
    """A model that is asked whether a doubtful loop is stuck. It is sent the user's request and the latest steps."""

    model: str | None = None
    """With `ask`, it only finds the price."""
    base_url: str | None = None
    """Of an OpenAI-compatible API. Its key is read from `LOOPGUARD_JUDGE_API_KEY`."""
    ask: Callable[[str], str | Awaitable[str]] | None = None
    """In place of `base_url`, a function from the prompt to the reply's text."""
    wait_seconds: float = 0
    """How long `decision()` and `should_stop()` wait for an opinion that is due."""
    timeout_seconds: float = 60
    max_calls_per_loop: int | None = 30
    max_calls_per_minute: int | None = 600
    prompt_characters: int = 16_000
    put_off_steps: int = 100
    """By how many steps "not stuck" can put off a stop that the rules would make."""
    record_words: bool = False
    """Let its reason and advice, which may quote content, go to spans, the journal, Redis and the webhook."""

    def __post_init__(self) -> None:
        if self.ask is None:
            if not is_http(self.base_url):
                raise PolicyError('base_url must be the address of an API, such as "https://api.openai.com/v1"')
            if "@" in (address := urlsplit(str(self.base_url))).netloc or address.query:
                raise PolicyError(f"base_url must hold no password and no query. Put the key in {KEY_VARIABLE}")
        elif not callable(self.ask) or self.base_url is not None:
            raise PolicyError("ask must be a function from the prompt to the reply's text, and replaces base_url")
        check_type(self, "model", str, optional=self.ask is not None)
        check_number(self, "wait_seconds", least=0, most=_A_DAY)
        check_number(self, "timeout_seconds", above=0, most=_A_DAY)
        check_count(self, "max_calls_per_loop", least=0, optional=True)
        check_count(self, "max_calls_per_minute", optional=True)
        check_count(self, "prompt_characters", least=3000)
        check_count(self, "put_off_steps", least=0)
        check_type(self, "record_words", bool)
