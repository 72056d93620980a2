// Export and import.

import { asMarkdown, readText } from "./attachments.js";
import { addRecords, findConversation, givenTitle, newestFirst, oldestFirst, titleOf } from "./conversations.js";
import { element, notify } from "./dom.js";
import { isImageUrl } from "./images.js";

const FORMAT = { format: "sluice-conversations", version: 2 };

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function exportBranch(conversation, messages) {
  const parts = messages.flatMap((message) => [
    message.role === "user" ? "## You" : `## ${message.model ?? "Assistant"}`,
    message.reasoning && message.reasoning.trim().replace(/^/gm, "> "),
    asMarkdown(message),
  ]);
  const title = titleOf(conversation);
  const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "conversation";
  download(`${name}.md`, "text/markdown", `${[`# ${title}`, ...parts].filter(Boolean).join("\n\n")}\n`);
}

export function exportAll() {
  // A browser that was short of space may have saved a reply and not its question.
  const rooted = (message) =>
    findConversation(message.conversation).messages.has(message.parent) ? message : { ...message, parent: null };
  const conversations = newestFirst().map((conversation) => ({
    id: conversation.id,
    title: givenTitle(conversation),
    messages: oldestFirst(conversation).map(rooted),
  }));
  const name = `sluice-${new Date().toISOString().slice(0, 10)}.json`;
  download(name, "application/json", JSON.stringify({ ...FORMAT, conversations }, null, 1));
}

const isText = (value) => typeof value === "string";
const isListOf = (value, test) => value === undefined || (Array.isArray(value) && value.every(test));
const isAttachment = ({ name, text, image }) => isText(name) && (image ? isImageUrl(image) : isText(text));

// Each message follows its parent, which rules out circles.
function check({ id, title = "", messages }) {
  const earlier = new Set([null]);
  for (const message of messages) {
    const { content, reasoning = "", model = "", ending = "", error = "", timings = {} } = message;
    const fits =
      [id, title, message.id, content, reasoning, model, ending, error].every(isText) &&
      ["user", "assistant"].includes(message.role) &&
      message.conversation === id &&
      earlier.has(message.parent) &&
      !earlier.has(message.id) &&
      Number.isFinite(message.created) &&
      typeof timings === "object" &&
      isListOf(message.warnings, isText) &&
      isListOf(message.attachments, isAttachment);
    if (!fits) throw new Error("it has a damaged message");
    earlier.add(message.id);
  }
}

// Adds what this browser lacks, and changes nothing that it has.
export async function importFile(file) {
  try {
    const { format, version, conversations } = JSON.parse(await readText(file));
    if (format !== FORMAT.format) throw new Error('it was not made by "Export all"');
    if (version !== FORMAT.version) throw new Error("it comes from another version of sluice");
    conversations.forEach(check);
    const isNew = (message) => !findConversation(message.conversation)?.messages.has(message.id);
    const messages = conversations.flatMap((conversation) => conversation.messages.filter(isNew));
    const titled = conversations.filter(({ id, title }) => title && !findConversation(id));
    await addRecords(
      messages,
      titled.map(({ id, title }) => ({ id, title })),
    );
    notify(`Added ${messages.length} messages from ${file.name}.`);
  } catch (error) {
    notify(`${file.name} was not imported: ${error.message}`);
  }
}
