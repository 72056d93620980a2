// An attachment is {name, text}, or {name, image} with a data: URL.

import { element, iconButton } from "./dom.js";
import { imageType, readImage } from "./images.js";

const MAX_MIB = 8;

// UTF-8, or UTF-16 with a byte order mark. Anything else is refused rather than guessed at.
export async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  return new TextDecoder(encoding, { fatal: true }).decode(bytes);
}

export async function readAttachment(file) {
  const type = await imageType(file);
  if (type) return { name: file.name, image: await readImage(file, type) };
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_MIB} MiB.`);
  const text = await readText(file).catch(() => null);
  if (text === null || text.includes("\0") || text.startsWith("%PDF-")) {
    throw new Error(`${file.name} is not text in UTF-8 or UTF-16. Only text files, JPEG, PNG and WebP can be attached.`);
  }
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

export function removableChip({ name, image }, remove) {
  const thumbnail = image && element("img", { src: image, alt: "" });
  const button = iconButton("close", `Remove ${name}`, remove);
  return element("span", { className: "chip" }, thumbnail, element("span", {}, name), button);
}

// The fence is longer than any in the file, which therefore cannot end it.
function fenced({ name, text }) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File: ${name}\n${fence}\n${text}${text.endsWith("\n") ? "" : "\n"}${fence}`;
}

const paragraphs = (texts) => texts.filter(Boolean).join("\n\n");
const markdownOf = (file) => (file.image ? `![${file.name.replace(/[[\]\\]/g, "\\$&")}](${file.image})` : fenced(file));

export const asMarkdown = ({ content, attachments = [] }) => paragraphs([...attachments.map(markdownOf), content]);

export const textOf = ({ content, attachments = [] }) =>
  paragraphs([...attachments.filter(({ image }) => !image).map(fenced), content]);

// A message as the model reads it: its images, its files, and then what was typed.
export function requestContent({ content, attachments = [] }) {
  const images = attachments.filter(({ image }) => image);
  const text = textOf({ content, attachments });
  if (images.length === 0) return text;
  return [...images.map(({ image }) => ({ type: "image_url", image_url: { url: image } })), { type: "text", text }];
}
