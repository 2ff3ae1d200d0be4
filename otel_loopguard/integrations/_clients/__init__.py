"""Guards an agent from its requests to the model: what `wrap` and the LiteLLM guardrail share."""
