// Shows a reply as it comes: after its prompt, or as a turn of the conversation.
// A reply that takes less than this from its first event to its last came in one piece.
const ONE_PIECE_MS = 20;
const ENDINGS = { length: "reached the limit", stop: "met the stop text", end_of_text: "finished" };
// Utterances, oldest first, as /chat takes them.
const conversation = [];

class Continuation {
  constructor(prompt) {
    byId("echo").textContent = generates ? prompt : "";
    this.output = byId("output");
    this.output.textContent = "";
    this.end = byId("stats");
  }

  add({ text }) {
    this.output.append(text);
  }

  answeredBy() {}

  close() {}
}

class Turn {
  constructor(message) {
    this.message = message;
    this.speaker = element("small", "");
    this.reasoning = element("div", "", "reasoning");
    this.output = element("div", "", "said");
    this.end = byId("run");
    this.items = [element("li", message, "user"), element("li", "", "model")];
    this.items[1].append(this.speaker, this.reasoning, this.output);
    byId("conversation").append(...this.items);
    byId("prompt").value = "";
  }

  add({ text = "", reasoning = "", response }) {
    // The last event repeats the whole reply.
    if (response !== undefined) return;
    this.reasoning.append(reasoning);
    this.output.append(text);
  }

  answeredBy(model) {
    this.speaker.textContent = model;
  }

  // A message that got no reply goes back into the box, and the history stays as it was.
  close(answered) {
    if (answered) return conversation.push(this.message, this.output.textContent);
    for (const item of this.items) item.remove();
    byId("prompt").value = [this.message, byId("prompt").value].filter(Boolean).join("\n");
  }
}

function reveal(view) {
  byId("conversation").scrollTop = byId("conversation").scrollHeight;
  view.end.scrollIntoView({ block: "nearest" });
}

// The page follows the growing text, unless the reader has scrolled away from its end.
function following(view, change) {
  const { top } = view.end.getBoundingClientRect();
  const { scrollTop, scrollHeight, clientHeight } = byId("conversation");
  const atEnd = top > 0 && top < innerHeight && scrollHeight - scrollTop - clientHeight < 40;
  change();
  if (atEnd) reveal(view);
}

function showStats(facts) {
  byId("stats").replaceChildren(...facts.filter(Boolean).map((fact) => element("li", fact)));
}

// Gives the reason why the text ended. `facts` are shown after the reply's own figures.
async function showStream(stream, view, started, facts) {
  let first = null;
  let ending;
  for await (const event of stream) {
    const now = performance.now();
    first ??= now;
    ending = event.finish_reason;
    following(view, () => {
      view.add(event);
      // Some backends do not count tokens, and /chat does so only at the end.
      const tokens = event.generated_tokens ?? event.token_ids?.length;
      const count = tokens ?? [...view.output.textContent].length;
      const unit = tokens === undefined ? "character" : "token";
      showStats([
        `${count} ${unit}${count === 1 ? "" : "s"}`,
        `${((count * 1000) / (now - started)).toFixed(1)} ${unit}s/s`,
        now - first > ONE_PIECE_MS && `first after ${Math.round(first - started)} ms`,
        ...facts,
        ENDINGS[ending],
      ]);
    });
  }
  return ending;
}

function adviceOn(text, ending) {
  if (ending === "length" && byId("schema").value.trim()) {
    return "The JSON was cut short. Raise “New tokens”, or bound the schema's strings and lists.";
  }
  if (text) return "";
  if (ending === "stop") return "The reply met its stop text at once.";
  const hint = chatting() || byId("modes").hidden ? "" : " To ask a question, choose Conversation.";
  return `The model ended its text at once.${hint}`;
}
