import { byId, notify } from "./dom.js";
import { recall, remember } from "./storage.js";

const form = document.querySelector("#settings form");
const fields = [...form.elements].filter((field) => field.name);
const stored = () => recall("localStorage", "sluice.settings") ?? {};

// Each is the text of its field.
export const settings = {};

function show() {
  Object.assign(settings, stored());
  for (const field of fields) field.value = settings[field.name] ?? "";
  document.documentElement.dataset.theme = settings.theme ?? "";
}

// Only this one is written, so that what another tab has set stays.
export function changeSetting(name, value) {
  settings[name] = value;
  document.documentElement.dataset.theme = settings.theme ?? "";
  if (!remember("localStorage", "sluice.settings", { ...stored(), [name]: value })) {
    notify("This browser is not saving the settings.");
  }
}

// The fields of a request.
export function samplingFields() {
  const given = fields.filter(({ name, type }) => type === "number" && settings[name]);
  const request = Object.fromEntries(given.map(({ name }) => [name, Number(settings[name])]));
  if (settings.reasoning_effort) request.reasoning_effort = settings.reasoning_effort;
  return request;
}

export function showDefaults(parameters) {
  for (const field of fields) {
    field.dataset.hint ??= field.placeholder ?? "";
    const value = parameters[field.name];
    field.placeholder = typeof value === "number" && value >= 0 ? Number(value.toPrecision(6)) : field.dataset.hint;
  }
}

form.oninput = ({ target }) => changeSetting(target.name, target.value);
addEventListener("storage", ({ key }) => key === "sluice.settings" && show());
byId("open-settings").onclick = () => byId("settings").showModal();
show();
