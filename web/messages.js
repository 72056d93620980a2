// How a message is shown. A view is {node, update(message, versions)}, and `actions` are what its buttons do.

import { removableChip } from "./attachments.js";
import { copyButton, element, iconButton, onEnter, quietButton, setChildren } from "./dom.js";
import { markdownView } from "./markdown.js";
import { isRunning } from "./replies.js";
import { recall, remember } from "./storage.js";

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function figures(message) {
  const { timings, ending, unfinished, model } = message;
  const parts = timings
    ? [
        `${timings.predicted_n} tokens`,
        `${Number(timings.predicted_per_second).toFixed(1)} tokens/s`,
        `${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens cached`,
      ]
    : [];
  return [model, ...parts, ending, unfinished && !isRunning(message) && "unfinished"].filter(Boolean).join(" · ");
}

function versionPicker(actions) {
  const previous = iconButton("left", "Previous version");
  const next = iconButton("right", "Next version");
  const label = element("span");
  const node = element("span", { className: "versions" }, previous, label, next);
  const update = (message, versions) => {
    const index = versions.indexOf(message);
    node.hidden = versions.length < 2;
    setText(label, `${index + 1} / ${versions.length}`);
    for (const [button, version] of [
      [previous, versions[index - 1]],
      [next, versions[index + 1]],
    ]) {
      button.disabled = !version;
      button.onclick = () => actions.show(version, button.ariaLabel);
    }
  };
  return { node, update };
}

function imageView({ name, image }) {
  const view = element("button", { className: "picture", title: name }, element("img", { src: image, alt: name }));
  view.onclick = () => view.classList.toggle("large");
  return view;
}

// Its text is made only when it is opened, since it may be long.
function fileView({ name, text }) {
  const view = element("details", { className: "attachment" }, element("summary", { className: "chip" }, name));
  view.addEventListener("toggle", () => view.append(element("pre", {}, text)), { once: true });
  return view;
}

export function questionView(question, actions) {
  const versions = versionPicker(actions);
  const files = (question.attachments ?? []).map((file) => (file.image ? imageView : fileView)(file));
  const node = element("article", { className: "user" });
  const draftName = `sluice.edit.${question.id}`;
  const removedName = `sluice.removed.${question.id}`; // the indices of attachments
  const close = () => {
    for (const name of [draftName, removedName]) remember("sessionStorage", name, null);
    setChildren(node, [...files, ...plain]);
  };
  const edit = (value) => {
    const rows = Math.min(12, value.split("\n").length + 2);
    const box = element("textarea", { value, rows, ariaLabel: "Edited message" });
    const all = question.attachments ?? [];
    const removed = recall("sessionStorage", removedName) ?? [];
    const kept = new Set(all.filter((_, index) => !removed.includes(index)));
    const chips = [...kept].map((attachment, index) =>
      removableChip(attachment, () => {
        kept.delete(attachment);
        chips[index].remove();
        removed.push(all.indexOf(attachment));
        remember("sessionStorage", removedName, removed);
        box.oninput();
      }),
    );
    const save = () => {
      if (!box.value.trim() && kept.size === 0) return;
      close();
      actions.edit(question, { content: box.value, attachments: [...kept] });
    };
    box.oninput = () => remember("sessionStorage", draftName, box.value);
    onEnter(box, save);
    const buttons = element("div", { className: "actions" }, quietButton("Cancel", close), quietButton("Save", save));
    setChildren(node, [...chips, box, buttons]);
    box.focus();
  };
  const plain = [
    element("div", { className: "content", hidden: !question.content, dir: "auto" }, question.content),
    element("div", { className: "actions" }, [
      versions.node,
      copyButton(() => question.content),
      quietButton("Edit", () => edit(question.content)),
    ]),
  ];
  const begun = recall("sessionStorage", draftName);
  if (begun === null) close();
  else edit(begun);
  return { node, update: versions.update };
}

export function replyView(first, actions) {
  let reply = first; // another tab's reply is replaced as it grows
  const versions = versionPicker(actions);
  const summary = element("summary");
  const reasoning = markdownView("reasoning");
  const folded = element("details", {}, summary, reasoning.node);
  const content = markdownView("content");
  const error = element("div", { className: "error", role: "alert" });
  const warnings = element("div", { className: "warnings" });
  const numbers = element("span", { className: "figures" });
  const goOn = quietButton("Continue", () => actions.goOn(reply));
  const buttons = [copyButton(() => reply.content), quietButton("Retry", () => actions.retry(reply)), goOn];
  const node = element("article", { className: "assistant" }, [
    folded,
    content.node,
    error,
    warnings,
    element("div", { className: "actions" }, versions.node, buttons, numbers),
  ]);
  folded.ontoggle = () => reasoning.update(reply.reasoning ?? "");

  const update = (message, all) => {
    reply = message;
    versions.update(message, all);
    node.ariaBusy = isRunning(reply);
    folded.hidden = !reply.reasoning;
    setText(summary, isRunning(reply) && !reply.content ? "Reasoning…" : "Reasoning");
    if (folded.open) reasoning.update(reply.reasoning ?? "");
    content.update(reply.content);
    setText(error, reply.error ?? "");
    setText(warnings, (reply.warnings ?? []).join("\n"));
    setText(numbers, figures(reply));
    goOn.hidden = !reply.content || !(reply.ending || reply.error || reply.unfinished);
  };
  return { node, update };
}
