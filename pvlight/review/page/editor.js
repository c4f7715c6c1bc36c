// What the pointer does on the picture.
//
// Without a tool, a click removes an outline or proposes one, and a drag moves a corner, a side or the view.
// With a tool, each click sets a point of a sketch. No gesture needs a second button or a held key.

import { across, contains, distance, distanceToSide, minus, plus, rectangle, sidesOf } from "./geometry.js";
import { ask } from "./server.js";

const GRIP_PX = 8;
// A finger that clicks on a trackpad also moves the pointer a little.
const CLICK_PX = 4;
// The second click of a double click would undo the first.
const DOUBLE_CLICK_MS = 350;
// Browsers send a pinch as a scroll with Ctrl, in far smaller steps.
const ZOOM_PER_SCROLL = 0.002;
const ZOOM_PER_PINCH = 0.01;

export class Editor {
  /** "rectangle", "polygon", "cut", or null. */
  tool = null;
  /** The points that were set with the tool. */
  points = [];
  /** Where the pointer is, while it is over the picture. */
  pointer = undefined;
  /** Why the last click did nothing. */
  remark = "";

  #view;
  #review;
  #run;
  #press = null;
  #lastClick = null;
  /** The latest proposal: the `outlines` on offer, the `chosen` one, and the plot's `others`. */
  #proposal = null;

  /** `run` carries out an action after those before it, and shows its effect. */
  constructor(view, review, run) {
    this.#view = view;
    this.#review = review;
    this.#run = run;
    const listen = (type, handler) => {
      view.element.addEventListener(type, (event) => review.plot && handler(event), { passive: false });
    };
    listen("pointerdown", (event) => this.#onPress(event));
    listen("pointermove", (event) => this.#onMove(event));
    listen("pointerup", (event) => this.#onRelease(event));
    listen("pointercancel", () => (this.#press = null));
    listen("pointerleave", () => (this.pointer = undefined));
    listen("wheel", (event) => this.#onScroll(event));
  }

  get areOutlinesHidden() {
    return this.#view.element.classList.contains("bare");
  }

  get canClosePolygon() {
    return this.tool === "polygon" && this.points.length > 2;
  }

  /** Take up a tool, or put it down. Any sketch, drag or proposal ends. */
  use(tool) {
    Object.assign(this, { tool, points: [], remark: "" });
    this.#press = this.#proposal = null;
  }

  canResize(steps) {
    return Boolean(this.#proposal?.outlines[this.#proposal.chosen + steps]);
  }

  /** Replace the latest proposal by a larger or a smaller one. */
  resize(steps) {
    const { outlines, chosen, others } = this.#proposal;
    this.#review.redraw([...others, outlines[chosen + steps]], [], [...others, outlines[chosen]]);
    this.#proposal.chosen += steps;
  }

  closePolygon() {
    this.#finishSketch(this.points);
  }

  draw() {
    const outlines = this.#press?.dragged ?? this.#review.plot.outlines;
    const pointedAt = (this.pointer && this.#outlineAt(this.pointer, outlines)) ?? [];
    const corners = this.tool ? this.points : pointedAt.flat();
    this.#view.element.dataset.tool = this.tool ?? "";
    this.#view.draw({ outlines, corners, cuts: this.#review.plot.cuts, sketch: this.#sketch() });
  }

  #sketch() {
    if (!this.points.length) return [];
    const pointer = this.pointer ?? this.points.at(-1);
    const isRectangle = this.tool !== "polygon" && this.points.length === 2;
    return [[isRectangle ? rectangle(this.points, pointer) : [...this.points, pointer]]];
  }

  #onPress(event) {
    if (event.button !== 0 || !event.isPrimary) return;
    const start = this.#view.pointOf(event);
    const { outlines } = this.#review.plot;
    this.#press = { event, start, outlines, grip: this.#gripAt(start), isDrag: false };
    this.#view.element.setPointerCapture(event.pointerId);
  }

  #onMove(event) {
    const press = this.#press;
    this.pointer = this.#view.pointOf(event);
    if (press) press.isDrag ||= pixelsBetween(event, press.event) > CLICK_PX;
    if (!press) {
      this.#view.element.dataset.under = this.#thingAt(this.pointer);
    } else if (press.isDrag && press.grip) {
      press.dragged = moved(press.outlines, press.grip, minus(this.pointer, press.start));
    } else if (press.isDrag) {
      this.#view.pan(minus(press.start, this.pointer));
    }
    this.draw();
  }

  #onRelease(event) {
    const press = this.#press;
    const { plot } = this.#review;
    const runOnPlot = (action) => this.#run(() => this.#review.plot === plot && action());
    this.#press = null;
    if (press?.dragged) {
      runOnPlot(() => this.#finishDrag(press));
    } else if (press && !press.isDrag && !this.#isSecondClick(event)) {
      runOnPlot(() => (this.tool ? this.#setPoint(press.start) : this.#removeOrPropose(press.start)));
    } else if (press && !press.isDrag) {
      runOnPlot(() => this.canClosePolygon && this.closePolygon());
    }
  }

  #onScroll(event) {
    event.preventDefault();
    const rate = event.ctrlKey ? ZOOM_PER_PINCH : ZOOM_PER_SCROLL;
    this.#view.zoom(Math.exp(-event.deltaY * rate), this.#view.pointOf(event));
  }

  #isSecondClick(event) {
    const last = this.#lastClick;
    this.#lastClick = event;
    const isSoonAfter = last && event.timeStamp - last.timeStamp < DOUBLE_CLICK_MS;
    return isSoonAfter && pixelsBetween(event, last) <= CLICK_PX;
  }

  /** Let the next click count, wherever the last one was. */
  forgetClick() {
    this.#lastClick = null;
  }

  #finishDrag({ dragged, outlines }) {
    this.use(null);
    this.#review.redraw(dragged, [], outlines);
  }

  async #removeOrPropose(point) {
    const { plot } = this.#review;
    const clicked = this.#outlineAt(point);
    const wasHidden = this.areOutlinesHidden;
    this.use(null);
    this.#view.element.classList.remove("bare");
    if (clicked) {
      if (!wasHidden) this.#review.redraw(plot.outlines.filter((outline) => outline !== clicked));
    } else if (plot.ground.some((part) => contains(part, point))) {
      const { outlines, best } = await ask("GET", `proposals?x=${point[0]}&y=${point[1]}`);
      this.#proposal = { outlines, chosen: best, others: plot.outlines };
      this.#review.redraw([...plot.outlines, outlines[best]]);
    } else {
      this.remark = "That lies outside the blue border, and does not count.";
    }
  }

  #setPoint(point) {
    const isOn = (other) => distance(point, other) < this.#reach;
    if (this.tool !== "polygon" && this.points.length === 2) {
      this.#finishSketch(rectangle(this.points, point));
    } else if (this.canClosePolygon && isOn(this.points[0])) {
      this.closePolygon();
    } else if (!this.points.some((other) => distance(point, other) === 0)) {
      this.points.push(point);
    }
  }

  #finishSketch(ring) {
    const { outlines } = this.#review.plot;
    if (this.tool === "cut") this.#review.redraw(outlines, [[ring]]);
    else this.#review.redraw([...outlines, [ring]]);
    this.#view.element.classList.remove("bare");
    this.use(null);
  }

  #thingAt(point) {
    const grip = this.#gripAt(point);
    if (grip) return grip.length === 1 ? "corner" : "side";
    return !this.tool && this.#outlineAt(point) ? "outline" : "";
  }

  /** Return the outline around the point, or else one beside it, since a sliver has no inside to click. */
  #outlineAt(point, outlines = this.#review.plot.outlines) {
    const gapTo = (one) => Math.min(...one.flatMap(sidesOf).map((side) => distanceToSide(side, point)));
    return outlines.find((outline) => contains(outline, point)) ?? nearest(outlines, gapTo, this.#reach);
  }

  get #reach() {
    return GRIP_PX / this.#view.pixelsPerMetre;
  }

  /** Return the corners that a drag from the point would move: one, or the two of a side. */
  #gripAt(point) {
    if (this.tool || this.areOutlinesHidden) return undefined;
    const rings = this.#review.plot.outlines.flat();
    const corner = nearest(rings.flat(), (one) => distance(one, point), this.#reach);
    if (corner) return [corner];
    return nearest(rings.flatMap(sidesOf), (side) => distanceToSide(side, point), this.#reach);
  }
}

/** Return the outlines with the gripped corners moved. A side stays parallel to itself. */
function moved(outlines, grip, step) {
  const shift = grip.length === 1 ? step : across(grip, step);
  const move = (corner) => (grip.includes(corner) ? plus(corner, shift) : corner);
  return outlines.map((polygon) => polygon.map((ring) => ring.map(move)));
}

function nearest(things, distanceTo, reach) {
  const near = things.filter((thing) => distanceTo(thing) < reach);
  return near.sort((one, other) => distanceTo(one) - distanceTo(other))[0];
}

function pixelsBetween(event, other) {
  return distance([event.clientX, event.clientY], [other.clientX, other.clientY]);
}
