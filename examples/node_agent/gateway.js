// A plain tool loop that knows nothing of the guard, and is stopped by the gateway: node gateway.js
// Start examples/gateway first. It needs no package.

const url = process.env.GATEWAY_URL ?? "http://127.0.0.1:4000";
const key = process.env.GATEWAY_KEY ?? "sk-loopguard-example";
const tools = [{ type: "function", function: { name: "search", parameters: { type: "object" } } }];
const messages = [{ role: "user", content: process.argv[2] ?? "Find invoice 1042." }];

for (let step = 1; step <= 30; step++) {
  const response = await fetch(`${url}/v1/chat/completions`, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: `Bearer ${key}` },
    body: JSON.stringify({ model: "gpt-4o-mini", messages, tools }),
  });
  if (!response.ok) throw new Error(await response.text());
  const reply = (await response.json()).choices[0].message;
  if (!reply.tool_calls?.length) {
    console.log(reply.content);
    process.exit(reply.content.startsWith("[loopguard] Stopped") ? 1 : 0);
  }
  messages.push(reply);
  for (const call of reply.tool_calls) {
    console.log(`${step}: ${call.function.name} ${call.function.arguments}`);
    messages.push({ role: "tool", tool_call_id: call.id, content: "Nothing found." });
  }
}
