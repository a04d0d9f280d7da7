// An application that calls through the gateway, with the last key that this user was shown.
import { $, el, redraw } from "./dom.js";
import { send } from "./session.js";

export function showApplication(application, { resources }, { messages }) {
  const key = JSON.stringify(messages).match(/sk-gemma-\w+/g)?.at(-1);
  const name = resources.findLast(({ kind, backend }) => backend && kind !== "cloudrun")?.backend;
  const { missing, has_gateway, is_calling, endings, servers } = application;
  redraw($("#calling"), [missing, has_gateway, is_calling, key, name], () =>
    missing ? el("p.nothing", missing) : drawSwitch(has_gateway, is_calling, key, name),
  );
  redraw($("#endings"), endings, () =>
    Object.entries(endings).map(([ending, count]) => el("li", el("b", `${count}`), ending)),
  );
  redraw($("#answerers"), servers, () =>
    Object.entries(servers).map(([server, count]) => el("p.legend", `${count} to ${server}`)),
  );
}

function drawSwitch(hasGateway, isCalling, key, name) {
  if (isCalling) {
    return el("button.button", { onclick: () => send("traffic/stop", {}) }, "Stop the traffic");
  }
  if (!key || !name) return el("p.nothing", "It needs a VM or TPU, and /gemma keys add web.");
  if (!hasGateway) return el("p.nothing", "The gateway is not running yet.");
  const onclick = () => send("traffic/start", { key, name });
  return el("button.button.primary", { onclick }, `Send traffic to ${name}`);
}
