// What the coach has found: why the time goes where it does, what to try next, what each idea is worth.

const isProfiled = ({ target, coach }) => target === "cpu" && coach !== "off";
const WAITING = "Waiting for the search to end, since each would spoil the other's times.";
const BUSY = "Other work disturbed these times.";

function ideaFacts({ gain, reason }) {
  return [html("div.gain", {}, gain), html("div.muted", {}, reason)];
}

function missesTable({ levels, rows, label }) {
  const count = (number) => (number < 1000 ? String(number) : inUnits(number, ["", "k", "M", "G", "T"], 1000));
  return [
    html("h5", {}, "Cache misses, simulated"),
    table(["Buffer", "Accesses", ...levels], rows.map(([name, ...numbers]) => [name, ...numbers.map(count)])),
    html("p.muted.fine", {}, label),
  ];
}

function diagnosisPart(app) {
  const { profile, isWaiting } = app.findings;
  const { isPaused, steps } = app.timings;
  if (profile?.error) return notice(profile.error, "bad");
  if (!profile) {
    const idle = !app.isLive ? "This step was not profiled." : isPaused ? "Timing is off." : steps[app.view.node]?.error;
    return html("p.muted", {}, idle ?? (isWaiting ? WAITING : "Measuring…"));
  }
  const { diagnosis: { title, reason, place }, misses, isBusy } = profile;
  const at = app.view.places[place];
  return [
    html("b", {}, title), at && button("link", `${at.type} ${at.name}`, () => app.select(place), { "data-key": "diagnosed", title: "Choose that line" }),
    html("p", {}, reason, isBusy && html("span.muted", {}, ` ${BUSY}`)),
    misses && missesTable(misses),
  ];
}

function ideaCard(app, idea) {
  if (idea.hint) return html("div.idea", {}, html("span", {}, idea.hint));
  const action = (label, onclick) => button("small", label, onclick, { "data-key": `${label} ${idea.key}` });
  return html("div.idea", { "aria-current": app.draft?.idea?.key === idea.key && "true" },
    html("b", {}, idea.title),
    html("span.actions", {}, action("Preview", () => app.openIdea(idea)), action("Apply", () => app.takeIdea(idea))),
    ideaFacts(idea));
}

function ideasPart(app) {
  const { ideas, isWaiting } = app.findings;
  const { items = [], isWorking, isDone, error } = ideas ?? {};
  const isBusy = app.timings.steps[app.view.node]?.isBusy;
  const ask = (label, is_wanted) => button("small", label, () => app.command("suggest", { is_wanted }), { "data-key": "ideas" });
  const state = isWorking ? (isWaiting ? WAITING : "Trying ideas…")
    : !isDone ? "The coach tries some steps on this schedule, and keeps those that make it faster."
    : !items.length && !error && `None of the coach's ideas made this faster. ${isBusy ? `${BUSY} Threads gain nothing on a busy machine.` : "Tune searches more widely."}`;
  return [
    html("h5", {}, "What next", isWorking ? ask("Stop", false) : ask(isDone ? "Try again" : "Try ideas", true)),
    items.map((idea) => ideaCard(app, idea)),
    error && notice(error, "bad"),
    state && html("p.muted", { "data-working": isWorking }, state),
  ];
}

function coachPanel(app) {
  return html("div.coach", {},
    isProfiled(app.view) && html("div", {}, html("h5", {}, "Where the time goes"), diagnosisPart(app)),
    app.isLive && html("div", {}, ideasPart(app)));
}

function explanationPanel(app) {
  const { explanation, isWaiting } = app.findings;
  if (!app.view.number) return notice("No step has been taken yet. Here the steps are grouped into ideas, each with what it is worth.");
  const { items = [], isDone, error } = explanation ?? {};
  const most = Math.max(2, ...items.map((each) => each.speedup ?? 1));
  const opened = (app.tabs.openParts ??= new Set());
  const part = ({ title, reason, gain, speedup, scriptLines }) => html("details.part",
    { open: opened.has(title), ontoggle: ({ target }) => opened[target.open ? "add" : "delete"](title) },
    html("summary", { title: "Show its steps", "data-key": title }, html("b", {}, title),
      html("span.worth", { style: `width: ${(100 * Math.log(Math.max(speedup ?? 1, 1))) / Math.log(most)}%` }),
      html("span", {}, gain), html("span.muted.fine", {}, reason)),
    codeBlock(scriptLines));
  return [
    html("h5", {}, "Each idea, and what the schedule loses without it"),
    items.map(part),
    error && notice(error, "bad"),
    !isDone && html("p.muted", { "data-working": true }, isWaiting ? WAITING : "Measuring each idea…"),
  ];
}
