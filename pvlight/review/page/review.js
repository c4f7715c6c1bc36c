// The review as this tab knows it: its plots, the one in view, and the changes that can be undone.
//
// A change is shown at once and saved in the background. Whenever nothing waits to be saved, the tab takes
// over what the file holds, which another tab or QGIS may have changed too.

import { flush, post, unsavedCount } from "./outbox.js";
import { ask, fetchPicture } from "./server.js";

const PLOTS_AHEAD = 2;

export class Review {
  name = "";
  /** The `kind` of each plot and whether it is `checked`. A plot's number is its position plus one. */
  plots = [];
  /** The number of the plot to show. After the last plot it is null. */
  number = null;
  /** That plot, with its `ground`, `outlines` and `picture`, once it is loaded. */
  plot = null;

  #loading = new Map();
  #history = [];
  #changeCount = 0;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get firstUnchecked() {
    return this.plots.findIndex((plot) => !plot.checked) + 1 || null;
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  async goTo(number) {
    Object.assign(this, { number, plot: null });
    this.#onChange();
    if (number === null) return;
    const plot = await this.#load(number);
    if (this.number !== number) return;
    this.plot = plot;
    this.#onChange();
    // On a small machine, loading at once would delay the frame that shows this plot.
    requestAnimationFrame(() => setTimeout(() => this.#loadAround(number)));
  }

  /** Tick the plot and go on. With `outlines`, it gets those in the same step. */
  accept(outlines = this.plot.outlines) {
    const { checked } = this.plots[this.number - 1];
    this.#record({ outlines: this.plot.outlines, checked }, { outlines, checked: true });
    const isLookingAgain = checked && this.number < this.plots.length;
    return this.goTo(isLookingAgain ? this.number + 1 : this.firstUnchecked);
  }

  /** Give the plot other outlines. The server takes any `cuts` out of them. */
  redraw(outlines, cuts = [], before = this.plot.outlines) {
    this.#record({ outlines: before }, { outlines, cuts });
  }

  async undo() {
    const change = this.#history.at(-1);
    await this.goTo(change.number);
    this.#history.pop();
    this.#apply({ ...change, before: change.after, after: change.before });
  }

  /** Save what waits, and take over the file's outlines of the plot in view. */
  async save() {
    await flush();
    const { plot } = this;
    const stored = plot && (await this.#askIfUnchanged(`plots/${plot.number}`));
    if (stored && String(stored.bounds) === String(plot.bounds)) {
      Object.assign(plot, { outlines: stored.outlines, cuts: [] });
    }
    this.#onChange();
  }

  /** Save what waits, and take over the file's list of plots. */
  async refresh() {
    await flush();
    Object.assign(this, await this.#askIfUnchanged("review"));
    await this.save();
  }

  /** Return the server's answer, or null if a change was made meanwhile, which it may not show. */
  async #askIfUnchanged(path) {
    const count = this.#changeCount;
    if (unsavedCount()) return null;
    const answer = await ask("GET", path);
    return count === this.#changeCount ? answer : null;
  }

  #record(before, after) {
    const change = { number: this.number, bounds: this.plot.bounds, before, after };
    this.#apply(change);
    this.#history.push(change);
  }

  #apply(change) {
    post(change);
    this.#changeCount += 1;
    const { outlines, cuts = [], checked } = change.after;
    Object.assign(this.plot, { outlines, cuts });
    if (checked !== undefined) this.plots[change.number - 1].checked = checked;
    this.#onChange();
  }

  #load(number) {
    if (!this.#loading.has(number)) {
      const loading = this.#fetchPlot(number);
      loading.catch(() => this.#loading.delete(number));
      this.#loading.set(number, loading);
    }
    return this.#loading.get(number);
  }

  async #fetchPlot(number) {
    await flush();
    const [plot, picture] = await Promise.all([ask("GET", `plots/${number}`), fetchPicture(number)]);
    return { ...plot, number, picture, cuts: [] };
  }

  /** Load the next plots, and forget the pictures of distant ones. */
  #loadAround(number) {
    for (const other of this.#loading.keys()) {
      if (Math.abs(other - number) > PLOTS_AHEAD) this.#loading.delete(other);
    }
    for (let next = number + 1; next <= Math.min(number + PLOTS_AHEAD, this.plots.length); next += 1) {
      this.#load(next);
    }
  }
}
