// Asks for replies. Each goes on while another conversation is shown.

import { streamChat } from "./api.js";
import { requestContent } from "./attachments.js";
import { addMessage, exists, historyOf, messageChanged, onChange } from "./conversations.js";
import { model, refreshModels } from "./models.js";
import { samplingFields, settings } from "./settings.js";

const running = new Map(); // AbortControllers, by reply
let leaving = false; // a reload breaks the connection, which is no error of the server's

export const isRunning = (message) => running.has(message);
export const stop = (message) => running.get(message)?.abort();

function requestFor(reply) {
  const messages = historyOf(reply)
    .map((turn) => ({ role: turn.role, content: requestContent(turn), reasoning_content: turn.reasoning }))
    .filter(({ content }) => content);
  if (settings.system) messages.unshift({ role: "system", content: settings.system });
  return { model: reply.model, messages, ...samplingFields() };
}

async function receive(reply, signal) {
  try {
    for await (const { choices, timings, warnings } of streamChat(requestFor(reply), settings.key, signal)) {
      if (!model.context && !reply.timings && timings) refreshModels();
      reply.content += choices[0]?.delta.content ?? "";
      reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
      reply.timings = timings ?? reply.timings;
      reply.warnings = warnings ?? reply.warnings;
      if (choices[0]?.finish_reason === "length") reply.ending = "cut at the length limit";
      messageChanged(reply);
    }
  } catch (error) {
    if (signal.aborted) reply.ending = "stopped";
    else if (leaving) reply.ending = "interrupted";
    else reply.error = error.status === 401 ? "This server needs an API key. Enter it in Settings." : error.message;
  }
  running.delete(reply);
  delete reply.unfinished;
  messageChanged(reply);
}

// Adds a reply under the message `parent`, and returns it while it grows. The model goes on from what is `begun`.
export function startReply(conversation, parent, begun = { content: "", reasoning: "" }) {
  const { content, reasoning = "" } = begun;
  const fields = { role: "assistant", content, reasoning, model: model.name, unfinished: true };
  const reply = addMessage({ conversation, parent, ...fields });
  const controller = new AbortController();
  running.set(reply, controller);
  receive(reply, controller.signal);
  return reply;
}

onChange(() => [...running.keys()].filter((reply) => !exists(reply)).forEach(stop));
addEventListener("beforeunload", () => (leaving = true));
addEventListener("pageshow", () => (leaving = false));
