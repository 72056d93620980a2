// All conversations. Each is a tree of messages, and each message is a record that only the tab that made it writes.
// So an edit, a retry or a second tab can add a branch, but cannot overwrite anything.

import { dropUnsaved, keepUnsaved, openDatabase, takeWaitingMessages, write } from "./storage.js";

const SAVE_EVERY_MS = 250;

const conversations = new Map(); // by id: {id, messages: Map by id, updated}
const titles = new Map(); // by conversation, where the user gave one
const unsaved = new Set(); // messages that are newer here than in the database
const otherTabs = new BroadcastChannel("sluice");
const listeners = [];
let lastTime = 0;
let saveTimer = 0;

// crypto.randomUUID is missing on plain HTTP from another machine.
const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
const byAge = (a, b) => a.created - b.created || a.id.localeCompare(b.id);

function apply({ messages = [], titles: renamed = [], deleted = [] }) {
  for (const message of messages) {
    const id = message.conversation;
    if (!conversations.has(id)) conversations.set(id, { id, messages: new Map(), updated: 0 });
    const conversation = conversations.get(id);
    conversation.messages.set(message.id, message);
    conversation.updated = Math.max(conversation.updated, message.created);
  }
  for (const { id, title } of renamed) titles.set(id, title);
  for (const id of deleted) conversations.delete(id);
  for (const listener of listeners) listener();
}

async function commit(change) {
  const messages = change.messages ?? [];
  const finished = messages.filter((message) => !message.unfinished);
  for (const message of messages) unsaved.add(message);
  apply(change);
  otherTabs.postMessage(change);
  if (!(await write(change))) return;
  for (const message of finished) {
    unsaved.delete(message);
    dropUnsaved(message);
  }
}

// One tab may still write to a conversation that another has deleted, until it hears of that.
function hear({ messages = [], titles: renamed, deleted = [] }) {
  const begun = new Set(messages.filter(({ parent }) => !parent).map(({ conversation }) => conversation));
  const gone = new Set(deleted);
  const known = deleted.flatMap((id) => [...(conversations.get(id)?.messages.values() ?? [])]);
  const late = known.filter((message) => unsaved.has(message) || !gone.has(message.id));
  if (late.length > 0) write({ deleted: late.map(({ id }) => id) });
  const belongs = (message) => exists(message) || begun.has(message.conversation);
  apply({ messages: messages.filter(belongs), titles: renamed, deleted });
}

export async function loadConversations() {
  const meanwhile = []; // changes that what is read may lack
  otherTabs.onmessage = ({ data }) => meanwhile.push(data);
  const [messages, renamed] = await openDatabase();
  apply({ messages: [...messages, ...(await takeWaitingMessages(messages))], titles: renamed });
  meanwhile.forEach(hear);
  otherTabs.onmessage = ({ data }) => hear(data);
  addEventListener("pagehide", () => [...unsaved].filter(exists).forEach(keepUnsaved));
}

export const onChange = (listener) => listeners.push(listener);
export const findConversation = (id) => conversations.get(id);
export const newestFirst = () => [...conversations.values()].sort((a, b) => b.updated - a.updated);
export const oldestFirst = (conversation) => [...conversation.messages.values()].sort(byAge);
export const exists = (message) => conversations.has(message.conversation);
export const givenTitle = (conversation) => titles.get(conversation.id);

export function titleOf(conversation) {
  const [first] = oldestFirst(conversation);
  const words = first.content.trim().slice(0, 80) || first.attachments?.[0]?.name || "Untitled";
  return givenTitle(conversation) || words.replace(/\s+/g, " ");
}

// Without a `conversation` the message begins one.
export function addMessage({ conversation = newId(), parent = null, ...fields }) {
  lastTime = Math.max(Date.now(), lastTime + 1, (conversations.get(conversation)?.updated ?? 0) + 1);
  const message = { ...fields, id: newId(), conversation, parent, created: lastTime };
  commit({ messages: [message] });
  return message;
}

// For a reply that has grown. It is shown at once, and saved a few times a second and at its end.
export function messageChanged(message) {
  if (!exists(message)) return;
  if (!message.unfinished) return commit({ messages: [message] });
  unsaved.add(message);
  apply({});
  saveTimer ||= setTimeout(() => {
    saveTimer = 0;
    commit({ messages: [...unsaved].filter(exists) });
  }, SAVE_EVERY_MS);
}

export const addRecords = (messages, renamed) => commit({ messages, titles: renamed });
export const rename = (conversation, title) => commit({ titles: [{ id: conversation.id, title }] });
export const remove = (conversation) => commit({ deleted: [conversation.id, ...conversation.messages.keys()] });

// The message and those before it, from the first.
export function historyOf(message) {
  const { messages } = conversations.get(message.conversation);
  const history = [];
  for (let at = message; at; at = messages.get(at.parent)) history.push(at);
  return history.reverse();
}

// The branch through the message `anchor` that was last added to. Each message comes with all its versions.
export function branchOf(conversation, anchor) {
  const children = new Map();
  const below = new Set([anchor]);
  const all = oldestFirst(conversation);
  let last = conversation.messages.get(anchor) ?? all.at(-1);
  for (const message of all) {
    if (!children.has(message.parent)) children.set(message.parent, []);
    children.get(message.parent).push(message);
    if (!anchor || !below.has(message.parent)) continue;
    below.add(message.id);
    last = message;
  }
  return historyOf(last).map((message) => ({ message, versions: children.get(message.parent) }));
}
