// The checking page: its actions, their buttons and keys, and all that it says in words.
// Text from the server is only ever set as `textContent`.

import { Editor } from "./editor.js";
import { flush, unsavedCount } from "./outbox.js";
import { Pace } from "./pace.js";
import { Review } from "./review.js";
import { ServerError, ask, signIn } from "./server.js";
import { View } from "./view.js";

const RETRY_MS = 1000;
const ZOOM_STEP = 2;
// Nobody sees a plot and answers in less. What comes sooner is a double click or a key that bounced.
const GLANCE_MS = 350;
const TOO_SOON = "That came before you could see this one, so it is not accepted yet.";
const HINTS = {
  plot: "Click a false outline to remove it, and a missed array to add it. Drag corners and sides.",
  square: "Scan the bright ground for arrays, and click any that has no outline. Scroll to zoom.",
  proposal: "If the proposal does not fit, grow or shrink it, drag its sides, or undo it and draw.",
  rectangle: ["Click a corner of the array.", "Click the next corner.", "Click the opposite side."],
  cut: [
    "Click where the cut starts, on the line of the array's true edge.",
    "Click where the cut ends.",
    "Click beyond the part that is to go.",
  ],
  polygon: "Click each corner. To close the polygon, click the first one again or press Enter.",
};

const byId = (id) => document.getElementById(id);
const view = new View(byId("view"));
const review = new Review(render);
const editor = new Editor(view, review, run);
const pace = new Pace();
const buttons = [...document.querySelectorAll("[data-action]")];

let running = Promise.resolve();
let runningCount = 0;
let retryTimer;
let trouble = "";
let isStarted = false;
let isEstimating = false;
/** The plot in view, and the time since which it can be seen. */
let shown = { plot: null, since: 0 };

const hasPlot = () => review.plot !== null;

/** For each button, what it does (`act`), when it `can` be used, and whether it `isOn`. */
const actions = {
  accept: {
    can: () => hasPlot() && (!editor.points.length || editor.canClosePolygon),
    act: () => (editor.points.length ? editor.closePolygon() : accept()),
  },
  noPv: { can: hasPlot, act: () => accept([]) },
  back: {
    can: () => isStarted && review.number !== 1,
    act: () => move(() => review.goTo(review.number ? review.number - 1 : review.plots.length)),
  },
  resume: {
    can: () => review.number !== review.firstUnchecked,
    act: () => move(() => review.goTo(review.firstUnchecked)),
  },
  undo: {
    can: () => review.canUndo || editor.points.length > 0,
    act: () => (editor.points.length ? editor.points.pop() : move(() => review.undo())),
  },
  grow: { can: () => editor.canResize(1), act: () => editor.resize(1) },
  shrink: { can: () => editor.canResize(-1), act: () => editor.resize(-1) },
  rectangle: toolAction("rectangle"),
  polygon: toolAction("polygon"),
  cut: toolAction("cut"),
  cancel: { can: () => editor.tool !== null, act: () => editor.use(null) },
  hide: lookAction("bare"),
  lighten: lookAction("lightened"),
  zoomIn: { can: hasPlot, act: () => view.zoom(ZOOM_STEP, editor.pointer) },
  zoomOut: { can: hasPlot, act: () => view.zoom(1 / ZOOM_STEP, editor.pointer) },
  fit: { can: hasPlot, act: () => view.fit() },
  estimate: { can: () => !isEstimating, act: () => move(() => review.goTo(review.firstUnchecked)) },
  guide: { can: () => true, act: () => byId("guide").showModal() },
  quit: { can: () => isStarted, act: quit },
};

function toolAction(tool) {
  const isOn = () => editor.tool === tool;
  return { can: hasPlot, isOn, act: () => editor.use(isOn() ? null : tool) };
}

function lookAction(look) {
  const { classList } = view.element;
  return { can: hasPlot, isOn: () => classList.contains(look), act: () => classList.toggle(look) };
}

function accept(outlines) {
  const { kind, checked } = review.plots[review.number - 1];
  if (!checked) pace.count(kind);
  return move(() => review.accept(outlines));
}

/** Take a step that may lead to another plot, or past the last one. */
async function move(step) {
  editor.use(null);
  view.element.classList.remove("bare"); // Nobody should accept outlines that they never saw.
  await step();
  if (review.number === null) estimate().catch(complain);
}

async function estimate() {
  if (isEstimating) return;
  isEstimating = true;
  showReport(null, "All plots are checked. Estimating the totals…");
  try {
    await flush();
    const { report, folder } = await ask("POST", "estimate");
    if (report) {
      showReport(report, `The results are in ${folder}.`);
    } else {
      await review.refresh();
      await review.goTo(review.firstUnchecked);
    }
  } catch (error) {
    if (!(error.status >= 500)) throw error;
    // Estimating takes too long to try again and again.
    showReport(null, `There is no estimate: ${error.message}`);
  } finally {
    isEstimating = false;
    render();
  }
}

function showReport(address, outcome) {
  byId("outcome").textContent = outcome;
  byId("report").hidden = byId("report-link").hidden = !address;
  if (address) byId("report").src = byId("report-link").href = address;
}

async function quit() {
  await flush();
  await ask("POST", "quit");
  isStarted = false;
  byId("place").textContent = "All is saved. You can close this tab.";
}

/** Carry out an action once those before it are done, and save what it changed. */
function run(action) {
  runningCount += 1;
  render();
  running = running.then(action).catch(complain).then(() => {
    runningCount -= 1;
    render();
    if (isStarted) review.save().catch(complain);
  });
}

/** Say what went wrong. If it is the server, keep trying until all is saved and shown. */
function complain(error) {
  if (!(error instanceof ServerError)) console.error(error);
  trouble = error.message;
  render();
  clearTimeout(retryTimer);
  if (error instanceof ServerError && error.status !== 410) {
    retryTimer = setTimeout(() => recover().catch(complain), RETRY_MS);
  }
}

async function recover() {
  if (!isStarted) return start();
  await review.refresh();
  if (review.number === null) await estimate();
  else if (!review.plot) await review.goTo(review.number);
  trouble = "";
  render();
}

async function start() {
  await signIn();
  do await review.refresh();
  while (!review.plots.length);
  isStarted = true;
  trouble = "";
  if (review.firstUnchecked === 1) byId("guide").showModal();
  await move(() => review.goTo(review.firstUnchecked));
}

function render() {
  const unsaved = unsavedCount();
  const kept = unsaved ? ` This browser keeps your ${unsaved} unsaved change(s) for now.` : "";
  setText("trouble", trouble && trouble + kept);
  byId("trouble").hidden = !trouble;
  byId("checking").hidden = !isStarted || review.number === null;
  byId("result").hidden = !isStarted || review.number !== null;
  if (!review.plot) delete view.element.dataset.plot;
  view.element.ariaBusy = runningCount > 0 || !review.plot;
  for (const button of buttons) {
    const { can, isOn } = actions[button.dataset.action];
    button.disabled = !can();
    if (isOn) button.ariaPressed = isOn();
  }
  if (!isStarted) return;

  const left = review.plots.filter((plot) => !plot.checked);
  const done = review.plots.length - left.length;
  byId("progress").value = done / review.plots.length;
  const time = left.length ? `, about ${pace.minutesFor(left)} min left` : "";
  setText("left", `${done} of ${review.plots.length} checked${time}`);
  setText("name", review.name);
  setText("saved", unsaved ? "Saving…" : "Saved");
  if (review.number === null) setText("place", "The check is done");
  else if (review.plot) renderPlot();
}

function renderPlot() {
  const { kind, checked } = review.plots[review.number - 1];
  const countIn = (plots) => plots.filter((plot) => plot.kind === kind).length;
  const place = `${countIn(review.plots.slice(0, review.number))} of ${countIn(review.plots)}`;
  setText("place", `${kind === "square" ? "Square" : "Plot"} ${place}${checked ? ", checked" : ""}`);
  setText("hint", hint(kind));
  Object.assign(view.element.dataset, { plot: review.number, kind });
  if (shown.plot !== review.plot) shown = { plot: review.plot, since: performance.now() };
  view.show(review.plot);
  editor.draw();
}

function hint(kind) {
  if (editor.remark) return editor.remark;
  if (editor.tool === "polygon") return HINTS.polygon;
  if (editor.tool) return HINTS[editor.tool][editor.points.length];
  return editor.canResize(0) ? HINTS.proposal : HINTS[kind];
}

/** A screen reader reads text out whenever it is set, so that is done only if it differs. */
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function trigger(button, event) {
  const { action } = button.dataset;
  const { can, act } = actions[action];
  const { plot } = review;
  const isAfterGlance = event.timeStamp - shown.since >= GLANCE_MS;
  editor.forgetClick();
  run(() => {
    if (!can()) return;
    if (!wouldAccept(action) || (review.plot === plot && isAfterGlance)) return act();
    editor.remark = TOO_SOON;
  });
}

/** Leafing through checked plots accepts nothing, and neither does closing a polygon. */
function wouldAccept(action) {
  if (action !== "accept") return action === "noPv";
  return !review.plots[review.number - 1].checked && !editor.points.length;
}

function onKey(event) {
  const key = event.key === " " ? "Space" : event.key;
  const isOnControl = event.target.matches(":is(header, main) :is(button, a)");
  const isForFocused = isOnControl && ["Enter", "Space"].includes(key);
  if (byId("guide").open) shown.since = event.timeStamp; // The guide covers the plot, and this may close it.
  if (byId("guide").open || event.altKey || isForFocused) return;
  const name = `${event.ctrlKey ? "Control+" : ""}${event.metaKey ? "Meta+" : ""}${key}`.toLowerCase();
  const button = buttons.find((one) => one.dataset.keys?.toLowerCase().split(" ").includes(name));
  if (!button) return;
  event.preventDefault();
  if (!event.repeat) trigger(button, event); // A key that is held down would accept plots unseen.
}

for (const button of buttons) {
  if (button.dataset.keys) button.ariaKeyShortcuts = button.dataset.keys;
  button.addEventListener("click", (event) => trigger(button, event));
  // A clicked button takes no focus, so that Enter still accepts.
  button.addEventListener("mousedown", (event) => event.preventDefault());
}
view.element.addEventListener("pointerdown", () => document.activeElement.blur());
byId("guide").addEventListener("click", (event) => (shown.since = event.timeStamp));
byId("guide").addEventListener("close", () => pace.restart());
addEventListener("keydown", onKey);
addEventListener("focus", () => review.plot && review.refresh().catch(complain));
addEventListener("hashchange", () => location.reload());
addEventListener("beforeunload", (event) => trouble && unsavedCount() && event.preventDefault());
run(start);
