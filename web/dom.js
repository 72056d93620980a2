// Every node of the page is made here, and a string is only ever a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const quietButton = (label, onclick) => element("button", { className: "quiet", onclick }, label);

// index.html has the icons.
export function iconButton(icon, label, onclick) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#icon-${icon}`);
  svg.append(use);
  return element("button", { type: "button", className: "icon small", ariaLabel: label, title: label, onclick }, svg);
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP from another machine has only the older way.
  const box = element("textarea", { value: text });
  document.body.append(box);
  box.select();
  document.execCommand("copy");
  box.remove();
}

export function copyButton(text) {
  const button = quietButton("Copy", async () => {
    await copy(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

// Nodes that are there already are not touched, so a selection or the focus in them stays.
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// A touch keyboard has no Shift+Enter, so there Enter breaks the line.
export function onEnter(box, action) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    action();
  });
}

// Shows the text until it is dismissed.
export function notify(text) {
  if ([...byId("notices").children].some((notice) => notice.textContent === text)) return;
  const dismiss = iconButton("close", "Dismiss", () => notice.remove());
  const notice = element("p", { role: "alert" }, element("span", {}, text), dismiss);
  byId("notices").append(notice);
}
