// Markdown as DOM nodes. marked only reads it into tokens: HTML stays text, and an image is only a link to it.

import { element, setChildren } from "./dom.js";
import { codeBlock, maths } from "./typesetting.js";

const { marked } = window; // undefined in a build without it

// marked acts on these before it finds the code or maths around them, so there a noncharacter stands in for each.
const HIDDEN = "\t|*_!";
const STAND_INS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4";
const hidden = (text, which) => text.replace(which, (character) => STAND_INS[HIDDEN.indexOf(character)]);
const revealed = (text) => text.replace(/[\ufdd0-\ufdd4]/g, (standIn) => HIDDEN[STAND_INS.indexOf(standIn)]);

// marked takes quadratic time over a line of these, as a model in a loop writes.
const MARKS = /[*_!]/g;
const MAX_MARKS = 1000;

// As in Pandoc, a single $ touches its maths on both sides and no digit follows it, so that "$5 or $6" is text.
const INLINE_MATHS = /^(?:\$\$([^]{1,2000}?)\$\$|\\\[([^]{1,2000}?)\\\]|\\\(([^]{1,2000}?)\\\))/;
const DOLLAR_MATHS = /^\$(?!\s)((?:\\.|[^\\$\n`]){1,500})(?<!\s)\$(?!\w)/;
const BLOCK_MATHS = /^ {0,3}(?:\$\$((?:(?!\$\$)[^]){1,10000})\$\$|\\\[((?:(?!\\\])[^]){1,10000})\\\]) *(?:\n|$)/;
const ESCAPE_OR_CODE = /\\[`$]|(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)/;
const SPAN = new RegExp([ESCAPE_OR_CODE.source, INLINE_MATHS.source.slice(1), DOLLAR_MATHS.source.slice(1)].join("|"), "g");

marked?.use({
  breaks: true,
  mangle: false,
  // To return nothing turns a rule off, and false leaves it as it is. "[INFO]: started" must not vanish as a link's
  // definition, nor "20~30 to 40~50" be struck out.
  tokenizer: { html() {}, tag() {}, def() {}, del: (text) => (text.startsWith("~~") ? false : undefined) },
  extensions: [
    {
      name: "maths",
      level: "block",
      start: (text) => /\n {0,3}(?:\$\$|\\\[) *\n/.exec(text.slice(0, 2000))?.index,
      tokenizer(text) {
        const found = BLOCK_MATHS.exec(text);
        return found && { type: "maths", raw: found[0], tex: found[1] ?? found[2], display: true };
      },
    },
    {
      name: "maths",
      level: "inline",
      start: (text) => text.search(/\$|\\[([]/),
      tokenizer(text) {
        const found = INLINE_MATHS.exec(text) ?? DOLLAR_MATHS.exec(text);
        const display = text.startsWith("$$") || text.startsWith("\\[");
        return found && { type: "maths", raw: found[0], tex: found[1] ?? found[2] ?? found[3], display };
      },
    },
  ],
});

function hideInSpan(span) {
  if (span.startsWith("`")) return hidden(span, /(?<!\\)\|/g); // in a table, \| is how code writes a bar
  const outsideBrackets = span.replace(/\([^()]*\)|\{[^{}]*\}|\[[^[\]]*\]/g, "");
  const pairsStrayDollars = /\s\|\s|\B\*\*|\*\*\B|^\$\)/.test(outsideBrackets); // as in "| Price ($) | Total ($) |"
  return pairsStrayDollars ? span : hidden(span, /[|*_]/g);
}

// marked would turn a Makefile's tabs into spaces, end a table's cell within $P(A|B)$, and emphasis within $x^*$.
function hideInCodeAndMaths(text) {
  let fence = null;
  const hide = (line) => {
    const [, indent, bullet = "", mark, rest] = /^([ \t]*)([-*+] +|\d{1,9}[.)] +)?(`{3,}|~{3,})?([^]*)/.exec(line);
    if (!fence && mark && !rest.includes("`")) fence = { indent: indent + " ".repeat(bullet.length), mark };
    else if (!fence && line.match(MARKS)?.length > MAX_MARKS) return hidden(line, MARKS);
    else if (!fence) return line.replace(SPAN, hideInSpan);
    else if (!bullet && mark?.startsWith(fence.mark) && !rest.trim()) fence = null;
    else if (line.startsWith(fence.indent)) return fence.indent + hidden(line.slice(fence.indent.length), /\t/g);
    return line;
  };
  return text.split("\n").map(hide).join("\n");
}

const character = (entity) => new DOMParser().parseFromString(`<p>${entity}`, "text/html").body.textContent;
const decoded = (text) => revealed(text).replace(/&#?\w{1,32};/g, character);

// A table's cell has no other way to break a line than <br>.
function plain(text, inCell) {
  const lines = inCell ? text.split(/<br ?\/?>/) : [text];
  return lines.flatMap((line, index) => (index === 0 ? [decoded(line)] : [element("br"), decoded(line)]));
}

function link({ href, raw }, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return revealed(raw);
  return element("a", { href: decoded(href), target: "_blank", rel: "noopener noreferrer" }, children);
}

function table({ header, rows, align }) {
  const cell = (tag, { tokens }, column) => element(tag, { className: align[column] ?? "" }, nodesOf(tokens, true));
  const row = (tag, cells) => element("tr", {}, ...cells.map((each, column) => cell(tag, each, column)));
  const body = rows.map((cells) => row("td", cells));
  return element("table", {}, element("thead", {}, row("th", header)), element("tbody", {}, body));
}

function item({ task, checked, tokens }) {
  const box = task && element("input", { type: "checkbox", checked, disabled: true });
  // Within an item, marked calls a paragraph text.
  const follows = (index) => index > 0 && tokens[index].type === "text";
  const blocks = tokens.map((token, index) => (follows(index) ? { ...token, type: "paragraph" } : token));
  return element("li", { className: task ? "task" : "" }, box, nodesOf(blocks));
}

function list({ ordered, start, items }) {
  const node = element(ordered ? "ol" : "ul", { start }, items.map(item));
  const digits = ordered ? String(start + items.length - 1).length : 0;
  if (digits > 1) node.style.paddingLeft = `${digits + 1.5}ch`; // or the answer "1984." would lose a digit
  return node;
}

function nodeOf(token, inCell) {
  const inner = () => nodesOf(token.tokens, inCell);
  switch (token.type) {
    case "space": return [];
    case "text": return token.tokens ? inner() : plain(token.raw, inCell);
    case "escape": return token.raw.slice(1);
    case "paragraph": return element("p", { dir: "auto" }, inner());
    case "heading": return element(`h${token.depth}`, { dir: "auto" }, inner());
    case "blockquote": case "strong": case "em": case "del": return element(token.type, {}, inner());
    case "br": case "hr": return element(token.type);
    case "list": return list(token);
    case "table": return table(token);
    case "link": return link(token, inner());
    case "image": return link(token, decoded(token.text || token.href));
    case "codespan": return element("code", {}, decoded(token.text));
    case "code": return codeBlock(revealed(token.text), token.lang?.split(/\s/)[0] ?? "");
    case "maths": return maths(revealed(token.tex), revealed(token.raw), token.display);
    default: return revealed(token.raw);
  }
}

const nodesOf = (tokens, inCell) => tokens.flatMap((token) => nodeOf(token, inCell));

// Shows a text that grows. Blocks that have not changed keep their nodes, and so does a selection in them.
export function markdownView(className) {
  const node = element("div", { className: `${className} prose` });
  let shown = "";
  let blocks = [];
  const update = (text) => {
    if (text === shown) return;
    shown = text;
    try {
      blocks = marked.lexer(hideInCodeAndMaths(text)).map((token, index) => {
        const key = token.raw;
        if (blocks[index]?.key === key) return blocks[index];
        return { key, nodes: nodesOf([token]).map((part) => (typeof part === "string" ? new Text(part) : part)) };
      });
    } catch {
      // There is no marked, or the text nests too deeply for it.
      blocks = [{ nodes: [element("p", { className: "verbatim" }, text)] }];
    }
    const nodes = blocks.flatMap((block) => block.nodes);
    setChildren(node, nodes);
  };
  return { node, update };
}
