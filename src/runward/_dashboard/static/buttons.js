// The buttons that act on more than the view: those that steer a run, and those that copy.

import { fetchWithToken } from "./token.js";

const PATIENCE_MS = 3000;
const COPIED_MS = 1500;

// What a button could not do stays told until it is dismissed, also once the page is fresh again.
const undone = document.getElementById("undone");
undone.querySelector("button").onclick = () => tell("");

function tell(text) {
  undone.querySelector("span").textContent = text;
  undone.hidden = !text;
}

export async function steer(button) {
  const { post: url, confirm: question } = button.dataset;
  if (button.ariaDisabled === "true" || (question && !confirm(question))) return;
  const waiting = setTimeout(tell, PATIENCE_MS, `The request to ${button.id} has no answer yet.`);
  try {
    const response = await fetchWithToken(url, { method: "POST" });
    tell(response.ok ? "" : `Could not ${button.id}: ${await reasonIn(response)}`);
  } catch {
    tell(`The request to ${button.id} got no answer. Try again if the run's status does not change.`);
  }
  clearTimeout(waiting);
}

async function reasonIn(response) {
  const isJson = response.headers.get("Content-Type") === "application/json";
  return isJson ? (await response.json()).error : response.text();
}

export async function copy(button) {
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.toggleAttribute("data-copied", true);
    setTimeout(() => button.toggleAttribute("data-copied", false), COPIED_MS);
  } catch {
    tell(`The browser refused to copy ${button.dataset.copy}`);
  }
}
