// Draws messages. Text only ever goes in as text nodes, never as HTML.

const BOLD = /(?<!\w)\*\*([^*\s][^*\n]*)\*\*(?!\w)/;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className, dir: "auto" });
  node.append(...children);
  return node;
}

/** Models mark their headings with two stars. */
function withBold(text) {
  return text.split(BOLD).map((part, index) => (index % 2 ? element("strong", "", part) : part));
}

function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

function folded(title, texts) {
  const quotes = texts.map((text) => element("p", "", text));
  return element("details", "", element("summary", "", title), ...quotes);
}

function when(timestamp) {
  const date = new Date(timestamp ?? NaN);
  if (Number.isNaN(date.getTime())) return "";
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { timeStyle: "short", ...(!today && { dateStyle: "medium" }) });
}

function facts({ timestamp, result = {} }) {
  const { usage, conversation, speed, ending } = result;
  return [
    when(timestamp),
    usage && count(usage.completion_tokens, "token"),
    speed,
    usage && `${usage.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    conversation?.dropped_turns && `${count(conversation.dropped_turns, "earlier turn")} dropped`,
    conversation?.shortened && "your message was shortened to fit",
    ending,
  ].filter(Boolean);
}

/** `chat` is all the messages: recalled turns point into it, and a warning is not repeated every turn. */
export function drawMessage(message, chat = []) {
  const { care = {}, conversation = {}, reasoning, warnings = [] } = message.result ?? {};
  const recalled = (conversation.recalled ?? []).map((index) => chat[index]?.content ?? "");
  const before = chat[chat.indexOf(message) - 2]?.result?.warnings ?? [];
  const parts = [
    care.notice && element("p", "notice", care.notice),
    element("span", "unseen", message.role === "user" ? "You:" : "AI:"),
    reasoning && folded("Reasoning", [reasoning]),
    element("div", "text", ...(message.role === "user" ? [message.content] : withBold(message.content))),
    element("p", "facts", facts(message).join(" · ")),
    recalled.length && folded(`${count(recalled.length, "earlier turn")} recalled`, recalled),
    ...warnings.filter((each) => !before.includes(each)).map((warning) => element("p", "warning", warning)),
  ];
  const node = element("article", `message ${message.role}`, ...parts.filter(Boolean));
  node.classList.toggle("crisis", Boolean(care.crisis));
  node.removeAttribute("dir");
  return node;
}

/** What the page keeps of the server's last event. */
export function summarize({ usage, conversation, care, warnings, reasoning, details, debug_info: engine }) {
  const ending = details.finish_reason === "length" ? "cut at the length limit" : "";
  return { usage, conversation, care, warnings, reasoning, ending, speed: engine.match(/[\d,.]+ tok\/s/)?.[0] };
}
