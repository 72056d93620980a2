// The browser's storage. docs/chat-page.md gives the formats.

import { notify } from "./dom.js";

const UNSAVED = "sluice.unsaved.";
const VERSION_1 = "sluice.messages";

function warn(error) {
  notify(`This browser is not saving (${error.name}). Use "Export all" before you close the page.`);
}

// `area` is "localStorage" or "sessionStorage". Even to name one throws where storage is forbidden.
export function recall(area, name) {
  try {
    return JSON.parse(window[area].getItem(name));
  } catch {
    return null;
  }
}

export function remember(area, name, value) {
  try {
    if (value === null) window[area].removeItem(name);
    else window[area].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database = null;

// Resolves to the records of each store. Without a database the page still works, from memory.
export async function openDatabase() {
  try {
    const opening = indexedDB.open("sluice", 2);
    opening.onupgradeneeded = () => {
      for (const store of ["messages", "titles"]) opening.result.createObjectStore(store, { keyPath: "id" });
    };
    database = await result(opening);
    database.onversionchange = () => database.close();
    const reading = database.transaction(["messages", "titles"]);
    return await Promise.all(["messages", "titles"].map((store) => result(reading.objectStore(store).getAll())));
  } catch (error) {
    warn(error);
    return [[], []];
  }
}

// Applies all of a change or none of it, and resolves to whether it did.
export async function write({ messages = [], titles = [], deleted = [] }) {
  if (!database) return false;
  try {
    const writing = database.transaction(["messages", "titles"], "readwrite");
    for (const message of messages) writing.objectStore("messages").put(message);
    for (const title of titles) writing.objectStore("titles").put(title);
    for (const id of deleted) for (const store of ["messages", "titles"]) writing.objectStore(store).delete(id);
    await new Promise((resolve, reject) => {
      writing.oncomplete = resolve;
      writing.onabort = () => reject(writing.error ?? new DOMException("", "AbortError"));
    });
    return true;
  } catch (error) {
    warn(error);
    return false;
  }
}

// A page that is closing cannot wait for the database, but localStorage is written at once.
export const keepUnsaved = (message) => remember("localStorage", UNSAVED + message.id, message);
export const dropUnsaved = (message) => remember("localStorage", UNSAVED + message.id, null);

// Version 1 was one conversation, as a list. Its ids come from its text, so two tabs that migrate it make one copy.
// It has no times, and must be older than any of the `others` that were added to it.
function fromVersion1(list, others) {
  let hash = 0n;
  for (const byte of new TextEncoder().encode(JSON.stringify(list))) {
    hash = BigInt.asUintN(64, hash * 1099511628211n + BigInt(byte));
  }
  const conversation = `v1-${hash.toString(36)}`;
  const times = others.filter((other) => other.conversation === conversation).map(({ created }) => created);
  const start = Math.min(Date.now(), ...times) - list.length;
  return list.map((message, index) => ({
    ...message,
    id: `${conversation}-${index}`,
    conversation,
    parent: index === 0 ? null : `${conversation}-${index - 1}`,
    created: start + index,
  }));
}

// Moves into the database the messages that wait in localStorage, and returns them. `stored` are those that it has.
export async function takeWaitingMessages(stored) {
  const names = Array.isArray(recall("localStorage", VERSION_1)) ? [VERSION_1] : [];
  const unsavedNames = database ? Object.keys(localStorage).filter((name) => name.startsWith(UNSAVED)) : [];
  const unsaved = unsavedNames.map((name) => recall("localStorage", name)).filter(Boolean);
  const version1 = names.length > 0 ? fromVersion1(recall("localStorage", VERSION_1), [...stored, ...unsaved]) : [];
  // A conversation without a first message has been deleted since.
  const firsts = [...stored, ...version1, ...unsaved].filter(({ parent }) => !parent);
  const alive = new Set(firsts.map(({ conversation }) => conversation));
  const messages = [...version1, ...unsaved.filter(({ conversation }) => alive.has(conversation))];
  names.push(...unsavedNames);
  if (names.length > 0 && (await write({ messages }))) for (const name of names) remember("localStorage", name, null);
  return messages;
}
