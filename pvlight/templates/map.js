// The report's map. inventory/zoom_map.py writes its data, and describes it.
// Names come from users' files, so they reach the page only through textContent and fillText.

const MAX_PIXELS_PER_METRE = 60;
// A shape that is smaller than this on the screen is drawn as a dot, and a click this near to one chooses it.
const DOT_PX = 5;
const REACH_PX = 10;
const RING_PX = 16;
// A pointer that moves less than this has clicked, not dragged.
const CLICK_PX = 5;

const byId = (id) => document.getElementById(id);
const canvas = document.querySelector("#map canvas");
const context = canvas.getContext("2d");
const data = JSON.parse(byId("map-data").textContent);
const features = await unpack(data.features);
const zones = await unpack(data.zones);
const panels = data.panels.map(pictureOf);
const closeUps = data.closeUps.map(pictureOf).reverse();
const wholeMap = boundsAround(panels.flatMap(({ box }) => box));
// Parts that lie far apart are specks on the whole map, so they get rings and names, and room for those.
const wholeMapMargin = panels.length > 1 ? 0.08 * longerSide(wholeMap) : 0;

// The position in the middle of the canvas, and the CSS pixels for each unit of the map.
const view = { x: 0, y: 0, scale: 1 };
let chosen = null;
// Nothing is drawn until the canvas is shown.
let isDrawRequested = true;

// Reading the data

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const unpacked = await new Response(stream).json();
  return { ...unpacked, shapes: shapesOf(unpacked.shapes) };
}

// Each shape has its box, and its rings as lists of x, y, x, y, ….
function shapesOf(stored) {
  let [ringNumber, step, x, y] = [0, 0, 0, 0];

  function nextRing() {
    const corners = stored.corners[ringNumber];
    x += stored.x[ringNumber];
    y += stored.y[ringNumber];
    ringNumber += 1;
    const ring = [x, y];
    while (ring.length < 2 * (corners || 3)) {
      ring.push(ring.at(-2) + stored.steps[step++]);
    }
    if (corners === 0) {
      ring.push(ring[0] - ring[2] + ring[4], ring[1] - ring[3] + ring[5]);
    }
    return ring;
  }

  return stored.rings.map((count, number) => {
    const rings = Array.from({ length: count }, nextRing);
    return { number, rings, box: boundsAround(count === 1 ? rings[0] : rings.flat()) };
  });
}

function pictureOf({ bounds, jpeg }) {
  const [left, top, right, bottom] = bounds;
  const [a, b, c, d] = data.pixelMatrix;
  const corners = [[left, top], [right, top], [right, bottom], [left, bottom]];
  const box = boundsAround(corners.flatMap(([x, y]) => [a * x + c * y, b * x + d * y]));
  return { bounds, box, jpeg, image: null };
}

function imageOf(picture) {
  if (!picture.image) {
    picture.image = new Image();
    picture.image.addEventListener("load", requestDraw);
    picture.image.src = `data:image/jpeg;base64,${picture.jpeg}`;
  }
  return picture.image;
}

// Geometry. A box is [left, top, right, bottom].

function boundsAround(coordinates) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (let i = 0; i < coordinates.length; i += 2) {
    box[0] = Math.min(box[0], coordinates[i]);
    box[1] = Math.min(box[1], coordinates[i + 1]);
    box[2] = Math.max(box[2], coordinates[i]);
    box[3] = Math.max(box[3], coordinates[i + 1]);
  }
  return box;
}

function longerSide(box) {
  return Math.max(box[2] - box[0], box[3] - box[1]);
}

const overlaps = (one, other) => one[0] <= other[2] && other[0] <= one[2] && one[1] <= other[3] && other[1] <= one[3];
const sideOnScreen = (box) => longerSide(box) * view.scale;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// The canvas's size in CSS pixels is kept, because asking for it makes the browser lay the page out.
const size = { width: 1, height: 1 };
const screenX = (x) => (x - view.x) * view.scale + size.width / 2;
const screenY = (y) => (y - view.y) * view.scale + size.height / 2;
const mapX = (x) => (x - size.width / 2) / view.scale + view.x;
const mapY = (y) => (y - size.height / 2) / view.scale + view.y;
const middleOnScreen = (box) => [screenX((box[0] + box[2]) / 2), screenY((box[1] + box[3]) / 2)];
const isSpeck = ({ box }) => sideOnScreen(box) < 2 * RING_PX;

function distanceTo({ box }, x, y) {
  const [middleX, middleY] = middleOnScreen(box);
  return Math.hypot(middleX - x, middleY - y);
}

function pathOf({ rings }) {
  const path = new Path2D();
  for (const ring of rings) {
    path.moveTo(screenX(ring[0]), screenY(ring[1]));
    for (let i = 2; i < ring.length; i += 2) {
      path.lineTo(screenX(ring[i]), screenY(ring[i + 1]));
    }
    path.closePath();
  }
  return path;
}

// Drawing

function requestDraw() {
  if (!isDrawRequested) {
    isDrawRequested = true;
    requestAnimationFrame(draw);
  }
}

function draw() {
  isDrawRequested = false;
  const density = canvas.width / size.width;
  context.setTransform(density, 0, 0, density, 0, 0);
  context.lineJoin = "round";
  context.font = "600 14px system-ui, sans-serif";
  context.textAlign = "center";
  context.textBaseline = "middle";
  context.fillStyle = "white";
  context.fillRect(0, 0, size.width, size.height);
  const visible = [mapX(0), mapY(0), mapX(size.width), mapY(size.height)];
  const isVisible = ({ box }) => overlaps(box, visible);
  panels.filter(isVisible).forEach(drawPicture);
  closeUps.filter((one) => isVisible(one) && sideOnScreen(one.box) > 30).forEach(drawPicture);
  drawFeatures(features.shapes.filter(isVisible));
  const visibleZones = zones.shapes.filter(isVisible);
  visibleZones.forEach((zone) => drawOutline(zone, "white", 1.5));
  if (chosen) {
    drawOutline(chosen, "white", 3.5);
  }
  drawZoneNames(visibleZones);
  panels.filter(isSpeck).forEach(drawRing);
  drawScaleBar();
}

function drawPicture(picture) {
  const [left, top, right, bottom] = picture.bounds;
  context.save();
  context.transform(...data.pixelMatrix.map((value) => value * view.scale), screenX(0), screenY(0));
  context.imageSmoothingQuality = "high";
  context.drawImage(imageOf(picture), left, top, right - left, bottom - top);
  context.restore();
}

function drawOutline(shape, colour, width) {
  const path = pathOf(shape);
  context.strokeStyle = "black";
  context.lineWidth = width + 1.5;
  context.stroke(path);
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.stroke(path);
}

function drawFeatures(shapes) {
  // A district has far more arrays than the screen has room for, so each cell of it gets one dot.
  const dots = new Map();
  for (const shape of shapes) {
    const kind = features.kinds[shape.number];
    if (sideOnScreen(shape.box) >= DOT_PX) {
      drawOutline(shape, data.colours[kind], sideOnScreen(shape.box) < 20 ? 1.2 : 2);
    } else {
      const [x, y] = [screenX(shape.box[0]), screenY(shape.box[1])];
      const cell = Math.floor(y / DOT_PX) * 10_000 + Math.floor(x / DOT_PX);
      if (!dots.has(cell)) {
        dots.set(cell, { x, y, kind });
      }
    }
  }
  context.fillStyle = "black";
  dots.forEach(({ x, y }) => context.fillRect(x - 2, y - 2, 4, 4));
  data.colours.forEach((colour, number) => {
    context.fillStyle = colour;
    dots.forEach(({ x, y, kind }) => kind === number && context.fillRect(x - 1.3, y - 1.3, 2.6, 2.6));
  });
}

function drawText(text, x, y) {
  context.strokeStyle = "white";
  context.lineWidth = 4;
  context.strokeText(text, x, y);
  context.fillStyle = "black";
  context.fillText(text, x, y);
}

// The largest zones are named first, and a name that would cover another is left out.
function drawZoneNames(shapes) {
  const taken = [];
  for (const shape of shapes.filter(({ box }) => sideOnScreen(box) > 40)) {
    const name = zones.names[shape.number];
    const reach = context.measureText(name).width / 2 + 6;
    const [labelX, labelY] = zones.labels[shape.number];
    // A name stays on the screen for as long as it is still inside its zone there.
    const x = clamp(screenX(labelX), reach, size.width - reach);
    const y = clamp(screenY(labelY), 65, size.height - 50);
    const box = [x - reach, y - 10, x + reach, y + 10];
    if (!taken.some((other) => overlaps(box, other)) && contains(shape, x, y)) {
      drawText(name, x, y);
      taken.push(box);
    }
  }
}

function drawRing(panel) {
  const [x, y] = middleOnScreen(panel.box);
  context.beginPath();
  context.arc(x, y, RING_PX, 0, 2 * Math.PI);
  context.strokeStyle = "black";
  context.lineWidth = 1.5;
  context.stroke();
  drawText(`Part ${panels.indexOf(panel) + 1}`, x, y + RING_PX + 12);
}

function drawScaleBar() {
  const pixelsPerMetre = view.scale * data.unitsPerMetre;
  const most = 150 / pixelsPerMetre;
  const decade = 10 ** Math.floor(Math.log10(most));
  const metres = [5, 2, 1].map((factor) => factor * decade).find((length) => length <= most);
  const [length, y] = [metres * pixelsPerMetre, size.height - 14];
  context.fillStyle = "white";
  context.fillRect(10, y - 2, length + 4, 8);
  context.fillStyle = "black";
  context.fillRect(12, y, length, 4);
  drawText(metres < 1000 ? `${metres} m` : `${metres / 1000} km`, 12 + length / 2, y - 12);
}

// Choosing an array

function contains(shape, x, y) {
  const density = canvas.width / size.width;
  return context.isPointInPath(pathOf(shape), x * density, y * density, "evenodd");
}

function shapeAt(x, y) {
  const reach = [mapX(x - REACH_PX), mapY(y - REACH_PX), mapX(x + REACH_PX), mapY(y + REACH_PX)];
  const near = features.shapes.filter(({ box }) => overlaps(box, reach));
  const small = near.filter(({ box }) => sideOnScreen(box) < 3 * REACH_PX);
  small.sort((one, other) => distanceTo(one, x, y) - distanceTo(other, x, y));
  return near.find((shape) => contains(shape, x, y)) ?? small[0] ?? null;
}

function clickAt(x, y) {
  const part = panels.find((panel) => isSpeck(panel) && distanceTo(panel, x, y) < RING_PX);
  if (part) {
    show(part.box, 0);
  } else {
    choose(shapeAt(x, y));
  }
}

function choose(shape) {
  chosen = shape;
  const popup = byId("popup");
  popup.hidden = !shape;
  if (shape) {
    const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
    const rows = Object.entries(features.figures)
      .map(([label, values]) => [label, values[shape.number]])
      .filter(([, value]) => value !== null)
      .flatMap(([label, value]) => [element("dt", label), element("dd", value.toLocaleString("en"))]);
    popup.querySelector("strong").textContent = features.names[shape.number];
    popup.querySelector("dl").replaceChildren(...rows);
  }
  requestDraw();
}

// Moving the view

const scaleToFit = (box) => Math.min(size.width / (box[2] - box[0]), size.height / (box[3] - box[1]));

function moveBy(dx, dy) {
  view.x = clamp(view.x - dx / view.scale, wholeMap[0], wholeMap[2]);
  view.y = clamp(view.y - dy / view.scale, wholeMap[1], wholeMap[3]);
  requestDraw();
}

// The ground under the point (x, y) of the canvas stays there.
function zoomBy(factor, x = size.width / 2, y = size.height / 2) {
  const [fixedX, fixedY] = [mapX(x), mapY(y)];
  view.scale = clamp(view.scale * factor, scaleToFit(wholeMap) / 2, MAX_PIXELS_PER_METRE / data.unitsPerMetre);
  moveBy(x - screenX(fixedX), y - screenY(fixedY));
}

function show(box, margin = 15 * data.unitsPerMetre) {
  view.x = (box[0] + box[2]) / 2;
  view.y = (box[1] + box[3]) / 2;
  view.scale = scaleToFit([box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin]);
  requestDraw();
}

function listenToPointers() {
  const pointers = new Map();
  let travelled = 0;
  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    travelled = pointers.size ? Infinity : 0;
    pointers.set(event.pointerId, { x: event.offsetX, y: event.offsetY });
  });
  canvas.addEventListener("pointermove", (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) {
      return;
    }
    const now = { x: event.offsetX, y: event.offsetY };
    const other = [...pointers.values()].find((one) => one !== before);
    const apart = (one) => Math.max(1, Math.hypot(one.x - other.x, one.y - other.y));
    pointers.set(event.pointerId, now);
    travelled += Math.hypot(now.x - before.x, now.y - before.y);
    moveBy((now.x - before.x) / pointers.size, (now.y - before.y) / pointers.size);
    if (other) {
      zoomBy(apart(now) / apart(before), (now.x + other.x) / 2, (now.y + other.y) / 2);
    }
  });
  canvas.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && travelled < CLICK_PX) {
      clickAt(event.offsetX, event.offsetY);
    }
  });
  canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("dblclick", (event) => zoomBy(2, event.offsetX, event.offsetY));
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    // A pinch on a trackpad arrives as small steps of the wheel, with the control key.
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
    zoomBy(2 ** clamp(-pixels / 250, -1, 1), event.offsetX, event.offsetY);
  });
}

function listenToKeysAndButtons() {
  const keys = {
    "+": () => zoomBy(2),
    "-": () => zoomBy(0.5),
    ArrowLeft: () => moveBy(100, 0),
    ArrowRight: () => moveBy(-100, 0),
    ArrowUp: () => moveBy(0, 100),
    ArrowDown: () => moveBy(0, -100),
    Escape: () => choose(null),
  };
  canvas.addEventListener("keydown", (event) => {
    if (event.key in keys) {
      event.preventDefault();
      keys[event.key]();
    }
  });
  byId("zoom-in").addEventListener("click", keys["+"]);
  byId("zoom-out").addEventListener("click", keys["-"]);
  byId("whole").addEventListener("click", () => show(wholeMap, wholeMapMargin));
  for (const figure of document.querySelectorAll("[data-bounds]")) {
    figure.querySelector("img").addEventListener("click", () => {
      show(JSON.parse(figure.dataset.bounds));
      canvas.scrollIntoView({ block: "center" });
    });
  }
}

function listZones() {
  const list = byId("go-to");
  const names = [...new Set(zones.names)].sort(new Intl.Collator("en", { numeric: true }).compare);
  list.append(...names.map((name) => new Option(name, name)));
  list.hidden = !names.length;
  list.addEventListener("change", () => {
    const parts = zones.shapes.filter(({ number }) => zones.names[number] === list.value);
    show(boundsAround(parts.flatMap(({ box }) => box)));
    list.value = "";
  });
}

function fitCanvas() {
  // A hidden canvas has no width, and a scale of zero could never grow again.
  if (!canvas.clientWidth) {
    return;
  }
  // Two dots for each pixel keep the map sharp on paper too.
  const density = Math.max(2, devicePixelRatio);
  view.scale *= canvas.clientWidth / size.width;
  Object.assign(size, { width: canvas.clientWidth, height: canvas.clientHeight });
  Object.assign(canvas, { width: size.width * density, height: size.height * density });
}

// The still picture stays until the map can take its place, and for readers without scripts.
await Promise.all(panels.map((panel) => imageOf(panel).decode()));
byId("map").hidden = false;
byId("still")?.remove();
document.body.classList.add("zooms");
fitCanvas();
show(wholeMap, wholeMapMargin);
draw();
addEventListener("resize", () => {
  fitCanvas();
  draw();
});
listenToPointers();
listenToKeysAndButtons();
listZones();
