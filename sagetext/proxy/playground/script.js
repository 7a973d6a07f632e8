// What the page does: it learns of the models, runs requests, and follows the form.
const SAMPLES = {
  chat: "What is the capital of France?",
  complete: "Machine learning is great for humanity. It helps",
};
const LAYOUTS = { template: "chat model", convai: "ConvAI model", transcript: "base model" };
// The first refuses a seed, and the second is not documented to take one.
const UNSEEDED_BACKENDS = ["huggingface", "marketplace"];
const SLOW_MS = 15_000;
const TYPING_PAUSE_MS = 400;
const NEXT_STEP = "Check it with sagetext status, or in the terminal that runs sagetext local.";
const UNREACHABLE = new Problem(`Cannot reach the API. ${NEXT_STEP}`);
let models = [];
let modeChosen = false;
let running = null;

function announce(text) {
  byId("status").textContent = text;
}

// A failure is left to the next generation request, which meets it too and reports it.
async function findModels(signal) {
  if (models.length) return;
  const found = await call({ path: "/v1/models" }, apiKey(), signal)
    .then((response) => response.json())
    .catch(() => null);
  if (models.length || !found?.data?.length) return;
  models = found.data;
  if (models.length > 1) {
    byId("model").append(new Option("any", ""), ...models.map(({ id }) => new Option(id, id)));
    byId("model-field").hidden = false;
  }
  describeModel();
}

function describeModel() {
  const chosen = models.filter(({ id }) => ["", id].includes(byId("model").value));
  const { id, chat_layout: layout, max_model_len: context } = chosen[0];
  const facts = [`Model ${id}`, LAYOUTS[layout], context && `${context}-token context`];
  const names = `Models ${chosen.map((model) => model.id).join(", ")}`;
  show("about", chosen.length > 1 ? names : facts.filter(Boolean).join(" · "));
  // Only a backend that serves /chat reports a layout.
  byId("modes").hidden = !chosen.every((model) => model.chat_layout);
  if (byId("modes").hidden) byId("complete").checked = true;
  else if (!modeChosen && !conversation.length) {
    byId(layout === "transcript" ? "complete" : "chat").checked = true;
  }
  showMode();
}

function showMode() {
  const prompt = byId("prompt");
  if (!prompt.dataset.edited && !conversation.length) {
    prompt.value = SAMPLES[chatting() ? "chat" : "complete"];
  }
  document.body.classList.toggle("chatting", chatting());
  prompt.labels[0].textContent = chatting() ? "Message" : "Prompt";
  if (generates) byId("run").textContent = chatting() ? "Send" : "Generate";
  followForm();
}

function followForm() {
  byId("empty").hidden = !generates || chatting() || byId("prompt").value !== "";
  if (byId("curl").hidden) return;
  try {
    show("curl", curlCommand(formRequest(conversation)));
  } catch (problem) {
    show("curl", `# ${labelOf(problem.field)}: ${problem.message.split("\n")[0]}`);
  }
}

// Stops a request when the API has been silent for longer than any deployment may be.
class Run extends AbortController {
  timers = [];

  heard() {
    this.end();
    const slow = `Still waiting. The model may be busy or starting. ${NEXT_STEP}`;
    const silent = new Problem(`The API sent nothing for ${patience} seconds. ${NEXT_STEP}`);
    this.timers = [
      setTimeout(() => advise(slow), SLOW_MS),
      setTimeout(() => this.abort(silent), patience * 1000),
    ];
  }

  end() {
    this.timers.forEach(clearTimeout);
    show("note", "");
  }
}

function advise(text) {
  show("note", text);
  byId("note").scrollIntoView({ block: "nearest" });
  announce(text);
}

// The page draws the seed itself, so that it can show it.
function pageFields() {
  const fields = { stream: true };
  if (!UNSEEDED_BACKENDS.includes(backend)) fields.seed = Math.floor(Math.random() * 1e6);
  return chatting() ? { ...fields, details: true, return_token_ids: true } : fields;
}

// Gives advice on the reply, if it needs any.
async function send(run) {
  await findModels(run.signal);
  if (chatting() && !byId("prompt").value.trim()) {
    throw new Problem("Write a message first.", { field: "prompt" });
  }
  const request = formRequest(conversation, pageFields());
  const { seed } = JSON.parse(request.body);
  const view = new (chatting() ? Turn : Continuation)(byId("prompt").value);
  let answered = false;
  try {
    reveal(view);
    const started = performance.now();
    const response = await call(request, apiKey(), run.signal);
    const model = models.length > 1 && response.headers.get(MODEL_HEADER);
    if (model) view.answeredBy(model);
    const facts = [seed !== undefined && `seed ${seed}`, model && `answered by ${model}`];
    let advice = "";
    if (generates) {
      const ending = await showStream(events(response, () => run.heard()), view, started, facts);
      advice = adviceOn(view.output.textContent, ending);
    } else {
      view.add({ text: JSON.stringify((await response.json()).output, null, 2) });
      showStats([`${Math.round(performance.now() - started)} ms`, ...facts]);
      reveal(view);
    }
    answered = true;
    announce(`Done. ${view.output.textContent}`);
    return advice;
  } finally {
    view.close(answered || (wasStopped(run) && view.output.textContent !== ""));
  }
}

function wasStopped({ signal }) {
  return signal.aborted && !(signal.reason instanceof Problem);
}

// The buttons are never `disabled`, since a disabled button loses the keyboard's focus.
function setRunning(run) {
  running = run;
  for (const id of ["run", "clear"]) byId(id).ariaDisabled = Boolean(run);
  byId("stop").ariaDisabled = !run;
  document.body.classList.toggle("busy", Boolean(run));
}

byId("form").addEventListener("submit", async (submit) => {
  submit.preventDefault();
  if (running || auth === "iam") return;
  const run = new Run();
  clearProblem();
  showStats([]);
  setRunning(run);
  announce("Working. Escape stops it.");
  run.heard();
  try {
    const advice = await send(run).finally(() => run.end());
    if (advice) advise(advice);
  } catch (error) {
    const cause = run.signal.reason ?? error;
    announce(wasStopped(run) ? "Stopped." : "");
    if (wasStopped(run)) byId("stats").append(element("li", "stopped"));
    else showProblem(cause instanceof TypeError ? UNREACHABLE : cause);
  } finally {
    setRunning(null);
    followForm();
  }
});

byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());

byId("prompt").addEventListener("keydown", (press) => {
  const sends = press.ctrlKey || press.metaKey || (chatting() && !press.shiftKey);
  if (press.key !== "Enter" || press.isComposing || !sends) return;
  press.preventDefault();
  byId("form").requestSubmit();
});

byId("form").addEventListener("input", ({ target }) => {
  target.dataset.edited = "true";
  clearProblem();
  followForm();
});

let typingKey;
byId("key").addEventListener("input", () => {
  clearTimeout(typingKey);
  typingKey = setTimeout(findModels, TYPING_PAUSE_MS);
});

byId("model").addEventListener("change", describeModel);

byId("modes").addEventListener("change", () => {
  modeChosen = true;
  running?.abort();
  showStats([]);
  show("note", "");
  showMode();
});

byId("clear").addEventListener("click", () => {
  if (running) return;
  conversation.length = 0;
  byId("conversation").replaceChildren();
  showStats([]);
  followForm();
});

byId("copy").addEventListener("click", async ({ target }) => {
  try {
    show("curl", curlCommand(formRequest(conversation)));
  } catch (problem) {
    return showProblem(problem);
  }
  const label = (target.dataset.label ??= target.textContent);
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = label), 1500);
  } catch {
    // The browser refused the clipboard, so select the command for Ctrl+C.
    getSelection().selectAllChildren(byId("curl"));
  }
});

byId("openapi").href = `${stageUrl}/openapi.json`;
byId("key-field").hidden = !needsKey;
byId("signed").hidden = auth !== "iam";
byId("run").hidden = byId("stop").hidden = byId("result").hidden = auth === "iam";
byId("parameters").hidden = byId("modes").hidden = !generates;
showMode();
if (auth === "none") findModels();
