// The tasks of clients.py through Vercel's AI SDK, which uses /v1/responses.
//
//     npm install ai @ai-sdk/openai zod
//     node benchmarks/clients.mjs http://127.0.0.1:8765/v1 token

import { readFileSync } from "node:fs";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, tokenFile] = process.argv.slice(2);
const apiKey = readFileSync(tokenFile, "utf8").trim();
const served = await fetch(`${baseURL}/models`, { headers: { Authorization: `Bearer ${apiKey}` } });
const model = createOpenAI({ baseURL, apiKey })((await served.json()).data[0].id);

async function streamed() {
  const prompt = "In one sentence, what is the capital of France?";
  const text = await streamText({ model, prompt }).text;
  return [text.includes("Paris"), text];
}

async function structured() {
  const { output } = await generateText({
    model,
    prompt: "Extract the person: Ada Lovelace is 36 years old.",
    output: Output.object({ schema: z.object({ name: z.string(), age: z.number().int() }) }),
  });
  return [output.name === "Ada Lovelace" && output.age === 36, output];
}

async function toolLoop() {
  const asked = [];
  const get_temperature = tool({
    description: "Get the current temperature in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: ({ city }) => {
      asked.push(city);
      return "17 degrees Celsius";
    },
  });
  const { text } = await generateText({
    model,
    prompt: "What is the temperature in Paris?",
    tools: { get_temperature },
    stopWhen: stepCountIs(2),
  });
  return [asked.some((city) => city.includes("Paris")) && text.includes("17"), text];
}

const row = [];
for (const task of [streamed, structured, toolLoop]) {
  try {
    const [isRight, reply] = await task();
    console.error(`${task.name}:`, reply);
    row.push(isRight ? "right" : "wrong");
  } catch (error) {
    console.error(error);
    row.push("error");
  }
}
console.log(`| Vercel | ${row.join(" | ")} |`);
process.exitCode = row.every((result) => result === "right") ? 0 : 1;
