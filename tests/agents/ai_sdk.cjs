// A tool call and its answer with the Vercel AI SDK. The environment has the URL and the key.
const { readFileSync } = require("node:fs");
const { openai } = require("@ai-sdk/openai");
const { stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [model, prompt] = process.argv.slice(2);
const read = tool({ inputSchema: z.object({ path: z.string() }), execute: ({ path }) => readFileSync(path, "utf8") });
const system = "You read notes for the user. ".repeat(50);
streamText({ model: openai(model), system, prompt, tools: { read }, stopWhen: stepCountIs(2), maxRetries: 0 }).text.then(console.log);
