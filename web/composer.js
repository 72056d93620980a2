// The box in which a message is written. Each conversation has its own draft, which outlasts a reload of its tab.

import { readAttachment, removableChip } from "./attachments.js";
import { byId, notify, onEnter } from "./dom.js";
import { recall, remember } from "./storage.js";

const box = byId("prompt");
const drafts = new Map(); // {name, content, attachments}, by name
let draft = null;
const reads = new Set(); // of files; each resolves to whether all were taken
let onOpened;
const opened = new Promise((resolve) => (onOpened = resolve)); // the conversations take a moment to load

function save({ name, content, attachments }) {
  remember("sessionStorage", `sluice.draft.${name}`, content || null);
  if (attachments === undefined) return;
  if (!remember("sessionStorage", `sluice.files.${name}`, attachments.length > 0 ? attachments : null)) {
    notify("These files are too large to outlast a reload before they are sent.");
  }
}

function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function show() {
  const remove = (attachment) => {
    draft.attachments = draft.attachments.filter((other) => other !== attachment);
    save(draft);
    show();
  };
  const chips = draft.attachments.map((attachment) => removableChip(attachment, () => remove(attachment)));
  byId("attachments").replaceChildren(...chips);
  if (box.value !== draft.content) box.value = draft.content;
  fit();
}

async function read(files) {
  await opened;
  const target = draft;
  let tookAll = true;
  for (const file of files) {
    try {
      const attachment = await readAttachment(file);
      target.attachments.push(attachment);
    } catch (error) {
      notify(error.message);
      tookAll = false;
    }
  }
  save(target);
  show();
  return tookAll;
}

function attach(files) {
  const reading = read([...files]).finally(() => reads.delete(reading));
  reads.add(reading);
}

function draftOf(name) {
  if (!drafts.has(name)) {
    // The first draft takes what was typed while the page was starting.
    const content = (recall("sessionStorage", `sluice.draft.${name}`) ?? "") + (draft ? "" : box.value);
    drafts.set(name, { name, content, attachments: recall("sessionStorage", `sluice.files.${name}`) ?? [] });
  }
  return drafts.get(name);
}

export function openDraft(name) {
  draft = draftOf(name);
  onOpened();
  show();
}

// Adds the draft of a conversation that has gone to the open one.
export function rescueDraft(name) {
  const lost = draftOf(name);
  draft.content = [draft.content, lost.content].filter(Boolean).join("\n\n");
  draft.attachments.push(...lost.attachments);
  save(draft);
  save(Object.assign(lost, { content: "", attachments: [] }));
  show();
}

export const wasUsedEarly = () => !draft && (box.value !== "" || reads.size > 0);

// `send` returns whether it took the message.
export function startComposer(send) {
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    await opened;
    const sent = draft;
    if ((await Promise.all(reads)).includes(false) || sent !== draft) return;
    const { content, attachments } = sent;
    if ((!content.trim() && attachments.length === 0) || !send({ content, attachments })) return;
    save(Object.assign(sent, { content: "", attachments: [] }));
    show();
  };
  onEnter(box, () => byId("composer").requestSubmit());
  box.oninput = () => {
    if (!draft) return;
    draft.content = box.value;
    save({ name: draft.name, content: draft.content });
    fit();
  };
  // An office program puts a picture on the clipboard beside its text, and a browser puts HTML beside a picture.
  box.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    if (files.length === 0 || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attach(files);
  };
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => {
    attach(target.files);
    target.value = "";
  };
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length === 0) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  });
  addEventListener("resize", fit);
}
