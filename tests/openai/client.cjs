// The official Node client. Its arguments are the server's URL, a chat model and an encoder.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { OpenAI } = require("openai");
const { zodFunction, zodResponseFormat, zodTextFormat } = require("openai/helpers/zod");
const { z } = require("zod");

const [baseURL, model, encoder] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "key", maxRetries: 0 });
const ask = (content) => ({ model, temperature: 0, messages: [{ role: "user", content }] });
const [capital, answer] = ["What is the capital of France?", "The capital of France is Paris."];
const weather = "What is the weather in Paris, in celsius?";
const Weather = z.object({ city: z.string(), unit: z.enum(["celsius", "fahrenheit"]) });

test("chat, whole and streamed", async () => {
  assert.equal((await client.models.retrieve(model)).id, model);
  assert.equal((await client.chat.completions.create(ask(capital))).choices[0].message.content, answer);
  assert.equal(await client.chat.completions.stream(ask(capital)).finalContent(), answer);
});

test("tools and parsed output", async () => {
  const tools = [zodFunction({ name: "get_weather", parameters: Weather })];
  const calling = client.chat.completions.stream({ ...ask(weather), tools, tool_choice: "required", parallel_tool_calls: false });
  const [call] = (await calling.finalMessage()).tool_calls;
  assert.deepEqual(call.function.parsed_arguments, { city: "Paris", unit: "celsius" });
  const reply = await client.chat.completions.parse({ ...ask(weather), response_format: zodResponseFormat(Weather, "weather") });
  assert.match(reply.choices[0].message.parsed.city, /Paris/);
});

test("Zod's prefixes and enum keys", async () => {
  const Door = z.object({ code: z.string().startsWith("d-").max(6), locked: z.record(z.enum(["left", "right"]), z.boolean()) });
  const response_format = { type: "json_schema", json_schema: { name: "door", schema: z.toJSONSchema(Door) } };
  const reply = await client.chat.completions.create({ ...ask("Describe a door in JSON."), response_format });
  assert.match(Door.parse(JSON.parse(reply.choices[0].message.content)).code, /^d-/);
});

test("embeddings", async () => {
  const { data } = await client.embeddings.create({ model: encoder, input: ["one", "two"] });
  assert.deepEqual(data.map(({ embedding }) => [embedding.length, Math.hypot(...embedding).toFixed(3)]), Array(2).fill([384, "1.000"]));
});

test("responses", async () => {
  const asking = { model, temperature: 0, input: capital };
  assert.equal((await client.responses.create(asking)).output_text, answer);
  assert.equal((await client.responses.stream(asking).finalResponse()).output[0].content[0].text, answer);
  const parsed = await client.responses.parse({ ...asking, input: weather, text: { format: zodTextFormat(Weather, "weather") } });
  assert.match(parsed.output_parsed.city, /Paris/);
});

test("typed errors", async () => {
  await assert.rejects(client.withOptions({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
  await assert.rejects(client.models.retrieve("other"), OpenAI.NotFoundError);
  const tooHot = client.chat.completions.create({ ...ask(capital), temperature: 7 });
  await assert.rejects(tooHot, (error) => error instanceof OpenAI.BadRequestError && error.param === "temperature");
});
