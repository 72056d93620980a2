// The list of conversations, and the search through them.

import { textOf } from "./attachments.js";
import { newestFirst, oldestFirst, remove, rename, titleOf } from "./conversations.js";
import { byId, element, iconButton } from "./dom.js";
import { exportAll, importFile } from "./transfer.js";

const narrow = matchMedia("(max-width: 50rem)");
let shown = ""; // what the list was last made from

function period(time) {
  const daysAgo = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / 86_400_000);
  if (daysAgo <= 1) return daysAgo <= 0 ? "Today" : "Yesterday";
  return daysAgo < 7 ? "This week" : new Date(time).toLocaleDateString(undefined, { month: "long", year: "numeric" });
}

// The newest message of any branch that has the words, with the text around them. A title matches without one.
function find(conversation, words) {
  for (const message of oldestFirst(conversation).reverse()) {
    for (const text of [textOf(message), message.reasoning ?? ""]) {
      const found = words.exec(text);
      if (!found) continue;
      const end = found.index + found[0].length;
      const before = (found.index > 16 ? "…" : "") + text.slice(Math.max(0, found.index - 16), found.index);
      return { message, excerpt: [before, element("mark", {}, found[0]), text.slice(end, end + 60)] };
    }
  }
  return words.test(titleOf(conversation)) ? {} : null;
}

function row(conversation, current, { message, excerpt }) {
  const title = titleOf(conversation);
  const href = `#${[conversation.id, message?.id].filter(Boolean).map(encodeURIComponent).join("/")}`;
  const link = element("a", { href, title, onclick: closeOnPhone }, [
    element("span", {}, title),
    excerpt && element("small", {}, excerpt),
  ]);
  if (conversation === current) link.ariaCurrent = "page";
  const askTitle = () => {
    const answer = prompt("Title", title);
    if (answer !== null) rename(conversation, answer.trim());
  };
  const askDelete = () => confirm(`Delete "${title}" with all its branches?`) && remove(conversation);
  return element("li", {}, link, iconButton("pencil", "Rename", askTitle), iconButton("bin", "Delete", askDelete));
}

export function showSidebar(current) {
  const query = byId("search").value.trim();
  const conversations = newestFirst();
  const growing = (each) => query && [...each.messages.values()].some(({ unfinished }) => unfinished);
  const rowStates = conversations.map((each) => [each.updated, titleOf(each), growing(each)]);
  const state = JSON.stringify([query, current?.id, rowStates]);
  if (state === shown) return;
  shown = state;
  const words = query && new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "i");
  const rows = [];
  let heading = "";
  for (const conversation of conversations) {
    const found = words ? find(conversation, words) : {};
    if (!found) continue;
    if (heading !== period(conversation.updated)) {
      heading = period(conversation.updated);
      rows.push(element("li", { className: "heading" }, heading));
    }
    rows.push(row(conversation, current, found));
  }
  if (words && rows.length === 0) rows.push(element("li", { className: "heading" }, "Nothing found"));
  byId("conversations").replaceChildren(...rows);
}

// The list starts open on a wide screen and closed on a narrow one, and "toggled" is the other way.
export function closeOnPhone() {
  if (narrow.matches) document.body.classList.remove("toggled");
}

narrow.onchange = () => document.body.classList.remove("toggled");
byId("toggle-list").onclick = () => document.body.classList.toggle("toggled");
byId("shade").onclick = closeOnPhone;
byId("export-all").onclick = exportAll;
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = ({ target }) => {
  if (target.files.length > 0) importFile(target.files[0]);
  target.value = "";
};
