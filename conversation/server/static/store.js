// Keeps the chat and the settings in this browser. The server keeps neither.

import { base } from "./api.js";

const FORMAT = 1;
const CHAT = `conversation.chat:${base.pathname}`;
const SETTINGS = `conversation.settings:${base.pathname}`;

// A saved chat that can't be read stays untouched until the user deletes it.
let unreadable = null;

function read(name) {
  try {
    return localStorage.getItem(name);
  } catch {
    return null;
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function write(name, value) {
  try {
    if (value === null) localStorage.removeItem(name);
    else localStorage.setItem(name, JSON.stringify({ format: FORMAT, ...value }));
    return "";
  } catch {
    return "This browser's storage is full or blocked, so the chat is not being saved. Export it to keep it.";
  }
}

function isMessage(message) {
  return ["user", "assistant", "system"].includes(message?.role) && typeof message.content === "string";
}

/** Gives the chat, and a sentence for the user if the saved one can't be read. */
export function loadChat() {
  const text = read(CHAT);
  const saved = parse(text);
  const readable = saved?.format === FORMAT && Array.isArray(saved.messages) && saved.messages.every(isMessage);
  const why = saved?.format > FORMAT ? "comes from a newer version" : "can't be read";
  const problem = `The saved chat ${why}. It is left as it is, and nothing new is saved: export it, then delete it.`;
  unreadable = readable || text === null ? null : { text, problem };
  const chat = readable ? { persona: saved.persona, messages: saved.messages } : { persona: null, messages: [] };
  return { chat, problem: unreadable?.problem ?? "" };
}

/** Gives a sentence for the user if the chat was not saved. */
export function saveChat(chat) {
  return unreadable?.problem ?? write(CHAT, chat);
}

export function deleteChat() {
  unreadable = null;
  write(CHAT, null);
}

export function onChatChangedElsewhere(callback) {
  addEventListener("storage", (event) => [CHAT, null].includes(event.key) && callback());
}

export function loadSettings() {
  const saved = parse(read(SETTINGS));
  return (saved?.format === FORMAT && saved.values) || {};
}

export function saveSettings(values) {
  write(SETTINGS, { values });
}

/** The messages as the server and `conversation replay` take them. */
export function plainMessages(chat) {
  return chat.messages.map(({ role, content, timestamp }) => ({ role, content, timestamp }));
}

export function exportChat(chat) {
  if (unreadable) download("unreadable-chat.json", unreadable.text);
  if (unreadable && !chat.messages.length) return;
  const saved = { format: FORMAT, persona: chat.persona, messages: plainMessages(chat) };
  download(`chat-${new Date().toISOString().slice(0, 10)}.json`, JSON.stringify(saved, null, 2));
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
