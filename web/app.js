// The address says what is shown: #CONVERSATION, #CONVERSATION/MESSAGE for the branch through a message, or #new.

import { openDraft, rescueDraft, startComposer, wasUsedEarly } from "./composer.js";
import { addMessage, branchOf, findConversation, loadConversations, newestFirst, onChange } from "./conversations.js";
import { byId, notify, setChildren } from "./dom.js";
import { questionView, replyView } from "./messages.js";
import { model, refreshModels } from "./models.js";
import { isRunning, startReply, stop } from "./replies.js";
import { closeOnPhone, showSidebar } from "./sidebar.js";
import { exportBranch } from "./transfer.js";

const scroller = document.querySelector("main");
let place = { conversation: "new", anchor: undefined };
let views = new Map(); // by message id
let following = true; // the end of the conversation stays in view as it grows
let lastScrollTop = 0;
let paintTimer = 0;
let paintCost = 0;

function shownBranch() {
  const conversation = findConversation(place.conversation);
  return conversation ? branchOf(conversation, place.anchor) : [];
}

const shownMessages = () => shownBranch().map(({ message }) => message);

function showStatus(messages) {
  const timings = messages.findLast((message) => message.timings)?.timings;
  const used = timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0;
  const context = `Context: ${used.toLocaleString()} of ${model.context.toLocaleString()} tokens`;
  byId("status").textContent = model.context ? context : "";
  byId("send").hidden = isRunning(messages.at(-1));
  byId("stop").hidden = !byId("send").hidden;
  byId("export").hidden = messages.length === 0;
}

function paint() {
  const start = performance.now();
  const branch = shownBranch();
  const kept = views;
  views = new Map();
  for (const { message, versions } of branch) {
    const view = kept.get(message.id) ?? (message.role === "user" ? questionView : replyView)(message, actions);
    view.update(message, versions);
    views.set(message.id, view);
  }
  const nodes = [...views.values()].map(({ node }) => node);
  setChildren(byId("messages"), nodes);
  showStatus(branch.map(({ message }) => message));
  showSidebar(findConversation(place.conversation));
  paintCost = performance.now() - start;
}

// A long reply is painted less often, so that the page stays responsive.
function paintSoon() {
  paintTimer ||= setTimeout(
    () => {
      paintTimer = 0;
      paint();
    },
    Math.min(500, Math.max(30, 4 * paintCost)),
  );
}

function go(conversation, anchor) {
  const address = `#${[conversation, anchor].filter(Boolean).map(encodeURIComponent).join("/")}`;
  if (conversation === place.conversation) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  place = { conversation, anchor };
  openDraft(conversation);
  paint();
}

function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

// A reply that this one displaces would go on unseen, and hold it up.
function follow(reply) {
  const displaced = shownMessages().findLast((message) => message !== reply && isRunning(message));
  stop(displaced);
  go(reply.conversation, reply.id);
  scrollToEnd();
}

function ask(fields) {
  const question = addMessage({ role: "user", ...fields });
  follow(startReply(question.conversation, question.id));
}

// The arrow that was pressed goes with its message, so the focus moves to the new one's, or at an end to its other one.
function showVersion(message, arrowLabel) {
  go(message.conversation, message.id);
  const arrows = [...(views.get(message.id)?.node.querySelectorAll(".versions button:enabled") ?? [])];
  (arrows.find((arrow) => arrow.ariaLabel === arrowLabel) ?? arrows[0])?.focus();
}

const actions = {
  show: showVersion,
  retry: (reply) => follow(startReply(reply.conversation, reply.parent)),
  goOn: (reply) => follow(startReply(reply.conversation, reply.parent, reply)),
  edit: ({ conversation, parent }, draft) => ask({ conversation, parent, ...draft }),
};

function send(draft) {
  const last = shownMessages().at(-1);
  if (isRunning(last)) return false;
  if (model.isBlind && draft.attachments.some(({ image }) => image)) {
    notify(`${model.name} cannot see images. Remove them, or pick another model.`);
    return false;
  }
  // Another tab may still be adding to the reply, so the message follows a copy of what the model will see.
  const parent = last?.unfinished ? addMessage({ ...last, unfinished: undefined, ending: "interrupted" }) : last;
  ask({ conversation: parent?.conversation, parent: parent?.id, ...draft });
  return true;
}

function openAddress() {
  const parts = location.hash.slice(1).split("/");
  // Unlike decodeURIComponent, this takes any text.
  const [named, anchor] = parts.map((part) => new URLSearchParams(`id=${part}`).get("id"));
  // While the page was loading, it looked like a new chat.
  const conversation = findConversation(named) ?? (named || wasUsedEarly() ? undefined : newestFirst()[0]);
  place = { conversation: conversation?.id ?? "new" };
  // The branch is fixed now, so that another tab's retry does not change what this one shows.
  go(place.conversation, anchor ?? shownMessages().at(-1)?.id);
  if (named && named !== place.conversation) rescueDraft(named);
  scrollToEnd();
  if (!views.has(anchor) || anchor === shownMessages().at(-1).id) return;
  following = false;
  views.get(anchor).node.scrollIntoView({ block: "nearest" });
}

model.onchange = paintSoon;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  if (atEnd || scroller.scrollTop < lastScrollTop) following = atEnd;
  lastScrollTop = scroller.scrollTop;
};
// What the user opens stays where it is. Maths and code change their height after they are painted.
scroller.addEventListener("click", ({ target }) => target.closest("summary, button") && (following = false), true);
new ResizeObserver(() => following && scrollToEnd()).observe(byId("messages"));
byId("search").oninput = paintSoon;
byId("stop").onclick = () => stop(shownMessages().at(-1));
byId("export").onclick = () => exportBranch(findConversation(place.conversation), shownMessages());
byId("new-chat").onclick = () => {
  go("new");
  closeOnPhone();
  byId("prompt").focus();
};
startComposer(send);
refreshModels();
await loadConversations();
openAddress();
onChange(paintSoon);
addEventListener("hashchange", openAddress);
