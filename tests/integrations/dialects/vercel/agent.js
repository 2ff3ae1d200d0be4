// node agent.js VERSION TASK: runs the task with that version of the AI SDK, and prints its spans as OTLP JSON.
import { JsonTraceSerializer } from "@opentelemetry/otlp-transformer";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { z } from "zod";

const [version, prompt] = process.argv.slice(2);
const exporter = new InMemorySpanExporter();
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
provider.register();

const ai = await import(version === "6" ? "ai6" : "ai");
const { openai } = await import(version === "6" ? "openai6" : "@ai-sdk/openai");
if (version !== "6") {
  const { OpenTelemetry } = await import("@ai-sdk/otel");
  ai.registerTelemetry(new OpenTelemetry());
}

const statuses = ["queued", "running 40%", "running 85%", "done"];
await ai.generateText({
  model: openai.chat("gpt-4o-mini"),
  prompt,
  stopWhen: ai.stepCountIs(20),
  experimental_telemetry: { isEnabled: true, functionId: "helper" },
  tools: {
    search: ai.tool({
      inputSchema: z.object({ query: z.string() }),
      execute: ({ query }) => (query.includes("refund") ? "No results found." : `One page is about ${query}.`),
    }),
    get_job_status: ai.tool({ inputSchema: z.object({ job_id: z.string() }), execute: () => statuses.shift() }),
  },
});
await provider.forceFlush();
process.stdout.write(JsonTraceSerializer.serializeRequest(exporter.getFinishedSpans()));
