// The steps, and the model that is answering.
import { $, el, redraw } from "./dom.js";
import { visitHome } from "./home.js";
import { showPane } from "./session.js";

const STEPS = [
  {
    title: "Deploy",
    text: "Start a server on an L4 GPU. Tap the command, then Send.",
    commands: ["/gemma deploy l4"],
    done: ({ served }) => served.length > 0,
  },
  {
    title: "Check and ask",
    text: "See that it works, and ask it something.",
    commands: ["/gemma status", "/gemma check l4", "/gemma ask why is my GPU out of memory?"],
    done: (cloud, { messages }) =>
      messages.some(({ blocks }) => /TTFT [\d,]+ ms/.test(JSON.stringify(blocks))),
  },
  {
    title: "Benchmark",
    text: "Measure its speed and its cost per token, in about a minute.",
    commands: ["/gemma bench l4"],
    done: (cloud, { commands, messages }) =>
      commands.some(({ text }) => /^\S+\s+bench\b/.test(text)) &&
      messages.some(({ thread_ts, files }) => thread_ts && files.some(({ is_png }) => is_png)),
  },
  {
    title: "Break it",
    text:
      "In the Cloud panel, tap Crash the server: you get one alert, explained in a thread. " +
      "Once it is back, tap Starve its KV cache, and then the fix on the alert.",
    commands: [],
    done: ({ crashes }) => crashes > 0,
  },
  {
    title: "Update under load",
    text:
      "Add a second server and a key. Once the key works, tap Send traffic in the Cloud panel. " +
      "Then update, and see that no request fails.",
    commands: [
      "/gemma resize l4 --replicas 2",
      "/gemma keys add web",
      "/gemma update l4 --max-model-len 8k --watch 20s",
    ],
    // Only a rollout's added server takes the count past the two replicas.
    done: (cloud, slack, { servers }) => Object.keys(servers).length > 2,
  },
  {
    title: "Tear down",
    text: "Only on-call may approve. Tap Approve, then switch to On-call at the top and tap again.",
    commands: ["/gemma teardown l4"],
    done: ({ served, resources }) =>
      served.some((name) => !resources.some(({ backend }) => backend === name)),
  },
  {
    title: "Do it by taps",
    text: "Open Home, above the channel, or ask for the menu.",
    commands: ["/gemma menu"],
    done: (cloud, { home, commands }) =>
      Boolean(home) || commands.some(({ text }) => /^\S+\s*(menu|$)/.test(text)),
  },
];

function fill(command) {
  showPane("chat");
  visitHome(false);
  const field = $("#composer textarea");
  field.value = command;
  field.focus();
}

function drawStep({ title, text, commands }, done) {
  const buttons = commands.map((command) =>
    el("button", { onclick: () => fill(command) }, command),
  );
  return el(done ? "li.done" : "li", el("h3", title), el("p", text), buttons);
}

/** A step is ticked by what came of it, since a command may be refused. */
export function showGuide(cloud, slack, application) {
  const done = STEPS.map((step) => step.done(cloud, slack, application));
  redraw($("#steps"), done, () => STEPS.map((step, index) => drawStep(step, done[index])));
}

export function showModel(model) {
  redraw($("#model"), model, ({ name, detail, progress }) => [
    el("h2", "Model"),
    el("h3", name),
    progress !== null && el("progress", { value: progress, ariaLabel: "Download" }),
    el("p", detail),
  ]);
}
