// The model picker. Only a message loads a model: the page never asks about one that is not loaded.

import { call } from "./api.js";
import { byId, element } from "./dom.js";
import { changeSetting, settings, showDefaults } from "./settings.js";

const picker = byId("model").querySelector("select");
const note = byId("model").querySelector("span");
let refreshes = 0;
let picked = settings.model; // another tab may pick another

export const model = { name: picked, context: 0, isBlind: false, onchange: () => {} };

const isUp = ({ status }) => ["loaded", "sleeping"].includes(status?.value);
// What a model is for is known only once it has been loaded.
const mayChat = ({ architecture }) => architecture?.output_modalities.includes("text") ?? true;
const get = async (path) => (await call(path, settings.key)).json();

function stateOf({ status }) {
  if (status.failed) return "failed to load";
  return status.value === "loading" ? "is loading" : "loads with your next message";
}

export async function refreshModels() {
  const refresh = ++refreshes;
  try {
    const { data } = await get("v1/models");
    const chatting = data.filter(mayChat);
    const chosen = data.find(({ id }) => id === picked) ?? chatting.find(isUp) ?? chatting[0] ?? data[0];
    if (refresh !== refreshes) return;
    if (!chosen) throw new Error("This server has no models");
    if (data.some(({ id }, index) => picker.options[index]?.value !== id) || data.length !== picker.length) {
      picker.replaceChildren(...data.map(({ id }) => element("option", { value: id }, id)));
    }
    picker.hidden = false;
    picker.value = picked = model.name = chosen.id;
    const props = isUp(chosen) ? await get(`props?model=${encodeURIComponent(chosen.id)}`) : null;
    if (refresh !== refreshes) return;
    note.textContent = props ? `on ${props.device}` : stateOf(chosen);
    model.context = props?.default_generation_settings.n_ctx ?? 0;
    model.isBlind = props?.modalities.vision === false;
    showDefaults(props?.default_generation_settings.params ?? {});
    model.onchange();
  } catch (error) {
    if (refresh !== refreshes) return;
    note.textContent = error.status === 401 ? "Enter the API key in Settings" : error.message;
    if (error.status === 503) setTimeout(refreshModels, 1000);
  }
}

picker.onchange = () => {
  picked = model.name = picker.value;
  changeSetting("model", picked);
  refreshModels();
};
byId("settings").onclose = refreshModels;
addEventListener("focus", refreshModels);
