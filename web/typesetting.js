// Maths and code. Each is plain text until its library, which loads when first needed, has read it.

import { copyButton, element } from "./dom.js";

const MAX_HIGHLIGHTED = 50_000;
const loads = new Map();

// Resolves to the library's global, which is undefined in a build without it.
function library(name, script, stylesheet) {
  if (!loads.has(name)) {
    const load = (tag, fields) =>
      new Promise((done) => document.head.append(element(tag, { ...fields, onload: done, onerror: done })));
    const style = stylesheet && load("link", { rel: "stylesheet", href: stylesheet });
    loads.set(name, Promise.all([style, load("script", { src: script })]));
  }
  return loads.get(name).then(() => window[name]);
}

export function maths(tex, source, displayMode) {
  const node = element("span", { className: displayMode ? "maths display" : "maths" }, source);
  library("katex", "lib/katex.js", "lib/katex.css").then((katex) => {
    try {
      katex?.render(tex, node, { displayMode, strict: "ignore", trust: false, maxSize: 20 });
    } catch {
      node.textContent = source;
    }
  });
  return node;
}

// highlight.js gives HTML. It is parsed in a document that loads and runs nothing, and only text and classes are taken.
function spansOf(html) {
  const copy = (node) =>
    node.nodeType === Node.TEXT_NODE ? node.data : element("span", { className: node.className }, childrenOf(node));
  const childrenOf = (node) => [...node.childNodes].map(copy);
  return childrenOf(new DOMParser().parseFromString(`<code>${html}</code>`, "text/html").body.firstChild);
}

export function codeBlock(text, language) {
  const code = element("code", {}, text);
  if (language && text.length <= MAX_HIGHLIGHTED) {
    library("hljs", "lib/highlight.js").then((hljs) => {
      if (hljs?.getLanguage(language)) code.replaceChildren(...spansOf(hljs.highlight(language, text, true).value));
    });
  }
  const caption = element("figcaption", {}, [element("span", {}, language), copyButton(() => text)]);
  return element("figure", {}, caption, element("pre", {}, code));
}
