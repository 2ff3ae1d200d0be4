"""How the call for a final answer forbids the use of tools. Taking them away would change what the model was sent."""

from functools import partial
from typing import Any


def no_tool(client_name: str) -> str | dict[str, str] | None:
    """The `tool_choice` that forbids every tool, for a framework that leaves its spelling to each provider's client."""
    if "anthropic" in client_name.lower():
        return {"type": "none"}
    return None if "bedrock" in client_name.lower() else "none"  # Bedrock's Converse API has no such choice


def can_force_a_tool(model_name: object) -> bool:
    """Claude refuses a request that forces a tool while it thinks, and its newer models always do."""
    return "claude" not in str(model_name).lower()


class WithToolChoice:
    """Stands in for a model's client, and adds the choice to each call of these methods."""

    def __init__(self, client: object, methods: tuple[str, ...], choice: object) -> None:
        self._client, self._methods, self._choice = client, methods, choice

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_client"), name)
        return partial(found, tool_choice=self._choice) if name in self._methods and self._choice else found
