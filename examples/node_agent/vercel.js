// Vercel's AI SDK, stopped by the guard through `stopWhen`: node vercel.js

import { trace } from "@opentelemetry/api";
import { generateText, jsonSchema, stepCountIs, tool } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import { decision, provider } from "./guard.js";

/** In place of a real model, such as openai("gpt-5"): one that keeps making the same search. */
let calls = 0;
const model = new MockLanguageModelV3({
  doGenerate: async () => ({
    content: [{ type: "tool-call", toolCallId: `call-${++calls}`, toolName: "search", input: '{"query":"invoice 1042"}' }],
    finishReason: { unified: "tool-calls" },
    usage: { inputTokens: { total: 900 }, outputTokens: { total: 40 } },
    warnings: [],
  }),
});

const search = tool({
  inputSchema: jsonSchema({ type: "object", properties: { query: { type: "string" } } }),
  execute: async () => "Invoice 1042 is in the archive.",
});

/** The SDK calls this after each step, inside its own span. */
async function guardSaysStop({ steps }) {
  const span = trace.getActiveSpan();
  const verdict = await decision(span);
  if (steps.length === 1) console.log(`trace ${span.spanContext().traceId}`);
  console.log(`${steps.length}: ${verdict.action}${verdict.reason ? ` (${verdict.reason}) ${verdict.message}` : ""}`);
  return verdict.should_stop;
}

await generateText({
  model,
  tools: { search },
  prompt: "Find invoice 1042.",
  stopWhen: [guardSaysStop, stepCountIs(30)], // the second is for when the guard is blind
  experimental_telemetry: { isEnabled: true },
});
await provider.shutdown();
