model_list:
  - model_name: gpt-4o-mini
    litellm_params:
      model: openai/gpt-4o-mini
      # A scripted model that repeats one search. For a real one, replace these two keys with your api_key.
      api_key: none
      mock_tool_calls:
        - { id: call_0, type: function, function: { name: search, arguments: '{"query": "invoice 1042"}' } }

guardrails:
  - guardrail_name: loopguard
    litellm_params:
      guardrail: otel_loopguard.integrations.litellm.LoopGuardGuardrail
      mode: [pre_call, post_call]
      default_on: true

general_settings:
  master_key: sk-loopguard-example
