// Talks to the server that sent this page.

export const base = new URL("..", import.meta.url);
const KEY = `conversation.key:${base.pathname}`;
let key = "";

try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // With storage blocked, the key is asked for on every visit.
}

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function hasKey() {
  return key !== "";
}

export function setKey(value) {
  key = value.trim();
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // As above.
  }
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(new URL(route, base), { ...options, headers });
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  throw new ServerError(error?.message ?? error ?? `The server answered ${response.status}.`, response.status);
}

export async function listPersonas() {
  return (await (await call("v1/models")).json()).data;
}

/** Streams one reply to `onEvent`, and gives the last event, which holds the whole result. */
export async function streamReply(messages, parameters, signal, onEvent) {
  const body = JSON.stringify({ inputs: messages, parameters, stream: true });
  const response = await call("predict", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new ServerError(event.error, 500);
      onEvent(event);
      if (event.details) return event;
    }
  }
  throw new ServerError("The connection closed before the reply was finished.", 502);
}
