// The picture of a plot with its outlines, and which part of it is in view.
// Points are in metres on the map, unless their name says that they are pixels of the view.

import { minus, plus, times } from "./geometry.js";

// A plot is shown with this much around it, so that its roofs can be understood.
const SMALLEST_VIEW_M = 30;
const MARGIN = 1.04;
const MAX_PIXELS_PER_M = 150;
const CORNER_PX = 7;
const SCALE_BARS_M = [1, 2, 5, 10, 20, 50];

export class View {
  #canvas;
  #plot = null;
  #centre = [0, 0];
  #shapes = { outlines: [], cuts: [], corners: [], sketch: [] };
  pixelsPerMetre = 1;

  constructor(element) {
    this.element = element;
    this.#canvas = element.querySelector("canvas");
    new ResizeObserver(() => this.#onResize()).observe(element);
  }

  /** Show a plot as a whole, unless it is already shown. */
  show(plot) {
    if (plot === this.#plot) return;
    this.#plot = plot;
    this.fit();
  }

  /** Draw any of the polygons `outlines`, `cuts` and `sketch`, and the points `corners`. */
  draw(shapes) {
    Object.assign(this.#shapes, shapes);
    const { outlines, cuts, corners, sketch } = this.#shapes;
    this.#setPath("halo", this.#pathOf(outlines));
    this.#setPath("outlines", this.#pathOf(outlines));
    this.#setPath("cuts", this.#pathOf(cuts));
    this.#setPath("sketch", this.#pathOf(sketch));
    this.#setPath("corners", corners.map((corner) => squareAt(this.#toPixels(corner))).join(""));
  }

  fit() {
    const [left, top, right, bottom] = this.#plot.bounds;
    this.#centre = [(left + right) / 2, (top + bottom) / 2];
    this.pixelsPerMetre = this.#scaleFor(this.#plot.bounds) / MARGIN;
    this.#drawAll();
  }

  /** Zoom so that the point `fixed` stays where it is. */
  zoom(factor, fixed = this.#centre) {
    const lowest = this.#scaleFor(this.#plot.pictureBounds);
    const scale = clamp(this.pixelsPerMetre * factor, lowest, MAX_PIXELS_PER_M);
    const centre = plus(fixed, times(minus(this.#centre, fixed), this.pixelsPerMetre / scale));
    this.pixelsPerMetre = scale;
    this.pan(minus(centre, this.#centre));
  }

  pan(step) {
    const [left, top, right, bottom] = this.#plot.pictureBounds;
    const [x, y] = plus(this.#centre, step);
    this.#centre = [clamp(x, left, right), clamp(y, top, bottom)];
    this.#drawAll();
  }

  pointOf({ clientX, clientY }) {
    const box = this.element.getBoundingClientRect();
    const pixels = minus([clientX - box.left, clientY - box.top], times(this.#size, 0.5));
    return plus(this.#centre, times(pixels, 1 / this.pixelsPerMetre));
  }

  get #size() {
    return [this.element.clientWidth, this.element.clientHeight];
  }

  #scaleFor([left, top, right, bottom]) {
    const [width, height] = this.#size;
    const sides = [right - left, bottom - top].map((side) => Math.max(side, SMALLEST_VIEW_M));
    return Math.min(width / sides[0], height / sides[1]);
  }

  #toPixels(point) {
    return plus(times(minus(point, this.#centre), this.pixelsPerMetre), times(this.#size, 0.5));
  }

  #onResize() {
    [this.#canvas.width, this.#canvas.height] = times(this.#size, devicePixelRatio);
    this.#drawAll();
  }

  #drawAll() {
    if (!this.#plot) return;
    this.#drawPicture();
    const [width, height] = this.#size;
    const ground = this.#pathOf(this.#plot.ground);
    this.#setPath("ground", ground);
    this.#setPath("outside", `M0,0H${width}V${height}H0Z${ground}`);
    const metres = SCALE_BARS_M.findLast((one) => one * this.pixelsPerMetre < 160) ?? 1;
    this.#setPath("scale", `M16,16h${metres * this.pixelsPerMetre}`);
    this.element.querySelector("#scale-label").textContent = `${metres} m`;
    this.draw({});
  }

  #drawPicture() {
    const { picture, pictureBounds } = this.#plot;
    const corner = this.#toPixels(pictureBounds.slice(0, 2));
    const size = minus(this.#toPixels(pictureBounds.slice(2)), corner);
    const context = this.#canvas.getContext("2d");
    const density = this.#canvas.width / this.#size[0];
    context.setTransform(density, 0, 0, density, 0, 0);
    context.clearRect(0, 0, ...this.#size);
    context.imageSmoothingQuality = "medium";
    context.drawImage(picture, ...corner, ...size);
  }

  #pathOf(polygons) {
    const ringPath = (ring) => `M${ring.map((point) => this.#toPixels(point)).join("L")}Z`;
    return polygons.flat().map(ringPath).join("");
  }

  #setPath(id, path) {
    this.element.querySelector(`#${id}`).setAttribute("d", path);
  }
}

function squareAt([x, y]) {
  return `M${x - CORNER_PX / 2},${y - CORNER_PX / 2}h${CORNER_PX}v${CORNER_PX}h${-CORNER_PX}Z`;
}

function clamp(value, lowest, highest) {
  return Math.min(highest, Math.max(lowest, value));
}
