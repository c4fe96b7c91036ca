// Ties the page's controls to the server and to the stored chat.

import { hasKey, listPersonas, ServerError, setKey, streamReply } from "./api.js";
import * as store from "./store.js";
import { drawMessage, summarize } from "./view.js";

const RETRY_MILLISECONDS = 1500;
const NEAR_THE_END_PIXELS = 80;
const $ = (id) => document.getElementById(id);

let personas = [];
let chat;
let running = null; // the AbortController of the reply being written

function tell(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

function currentPersona() {
  return personas.find(({ id }) => id === chat.persona) ?? personas[0];
}

function draw() {
  const persona = currentPersona();
  const greeting = persona?.greeting ? [drawMessage({ role: "assistant", content: persona.greeting })] : [];
  $("log").replaceChildren(...greeting, ...chat.messages.map((each) => drawMessage(each, chat.messages)));
  $("persona").value = persona?.id;
  $("model").textContent = persona?.root ?? "";
  tell("description", persona?.description ?? "");
  drawControls();
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function drawControls() {
  const busy = running !== null;
  $("stop").hidden = !busy;
  $("send").hidden = busy;
  $("send").disabled = $("persona").disabled = busy || !personas.length;
  $("delete").disabled = busy;
  $("regenerate").hidden = $("send").disabled || !chat.messages.length;
  $("regenerate").textContent = chat.messages.at(-1)?.role === "user" ? "Try again" : "Regenerate";
}

/** Makes a change, and follows the end of the chat unless the reader has scrolled away from it. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PIXELS) {
    $("scroller").scrollTop = $("scroller").scrollHeight;
  }
}

function load() {
  const saved = store.loadChat();
  chat = saved.chat;
  tell("storage-problem", saved.problem);
  draw();
}

function save() {
  chat.persona = currentPersona().id;
  tell("storage-problem", store.saveChat(chat));
}

function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

async function askForKey() {
  $("key-hint").textContent = hasKey() ? "That key was refused." : "It is kept until you close this tab.";
  if (await confirmed($("key-dialog"))) setKey($("key").value);
  $("key").value = "";
}

async function connect() {
  while (!personas.length) {
    try {
      personas = await listPersonas();
    } catch (error) {
      $("status").textContent = explain(error);
      if (error.status === 401) await askForKey();
      else await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
  $("persona").replaceChildren(...personas.map(({ id }) => new Option(id, id)));
  $("status").textContent = "You are talking to an AI. The chat is saved in this browser only.";
  draw();
}

function explain(error) {
  return error instanceof ServerError ? error.message : "The server can't be reached.";
}

function parameters() {
  const given = [...new FormData($("settings-form"))].filter(([, value]) => value.trim());
  const { facts, ...values } = Object.fromEntries(given);
  // Sampling is on, since a greedy reply would regenerate to the same words.
  return { ...values, facts: facts?.split("\n").filter(Boolean), persona: currentPersona().id, do_sample: true };
}

/** Answers the last user message. A reply being replaced comes back if no new one arrives. */
async function answer(replaced) {
  const reply = { role: "assistant", content: "" };
  const node = drawMessage(reply);
  node.setAttribute("aria-busy", "true");
  running = new AbortController();
  tell("problem", "");
  draw();
  following(() => $("log").append(node));
  let finished = false;
  let care;
  try {
    const last = await streamReply(store.plainMessages(chat), parameters(), running.signal, (event) => {
      care ??= event.care;
      reply.content += event.token.text;
      following(() => node.querySelector(".text").append(event.token.text));
    });
    reply.result = summarize(last);
    finished = true;
  } catch (error) {
    reply.result = { ending: running.signal.aborted ? "stopped" : "interrupted", care };
    // The crisis line would have come last.
    if (care?.referral) reply.content = `${reply.content}\n\n${care.referral}`.trim();
    if (!running.signal.aborted) tell("problem", explain(error));
    if (error.status === 401) await askForKey();
  }
  const kept = finished || reply.content ? { ...reply, timestamp: new Date().toISOString() } : replaced;
  if (kept) chat.messages.push(kept);
  running = null;
  save();
  if (document.activeElement === $("stop")) $("message").focus();
  following(() => {
    node.replaceWith(...(kept ? [drawMessage(kept, chat.messages)] : []));
    drawControls();
  });
}

function fitMessageBox() {
  const box = $("message");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value.trim();
  if (!content || $("send").disabled) return;
  chat.messages.push({ role: "user", content, timestamp: new Date().toISOString() });
  save();
  $("message").value = "";
  $("message").focus();
  fitMessageBox();
  answer();
});

$("message").addEventListener("input", fitMessageBox);
$("message").addEventListener("keydown", (event) => {
  // On a touch keyboard there is no Shift+Enter, so Enter stays a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

$("stop").addEventListener("click", () => running?.abort());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
});

$("regenerate").addEventListener("click", () => {
  $("message").focus();
  answer(chat.messages.at(-1).role === "assistant" ? chat.messages.pop() : undefined);
});

$("persona").addEventListener("change", () => {
  chat.persona = $("persona").value;
  save();
  draw();
});

$("export").addEventListener("click", () => store.exportChat({ ...chat, persona: currentPersona()?.id ?? chat.persona }));
$("delete").addEventListener("click", async () => {
  if (!(await confirmed($("delete-dialog")))) return;
  store.deleteChat();
  chat.messages = [];
  tell("storage-problem", "");
  tell("problem", "");
  draw();
});

$("open-settings").addEventListener("click", () => $("settings").showModal());
$("settings").addEventListener("close", () => {
  store.saveSettings(Object.fromEntries(new FormData($("settings-form"))));
});

for (const [name, value] of Object.entries(store.loadSettings())) {
  const field = $("settings-form").elements.namedItem(name);
  if (field) field.value = value;
}
store.onChatChangedElsewhere(() => running || load());
load();
connect();
