// Plane geometry. A point is [x, y], a ring is a list of points that does not repeat its first,
// and a polygon is its outer ring followed by its holes.

export const plus = (a, b) => [a[0] + b[0], a[1] + b[1]];
export const minus = (a, b) => [a[0] - b[0], a[1] - b[1]];
export const times = (a, factor) => [a[0] * factor, a[1] * factor];
export const distance = (a, b) => Math.hypot(...minus(a, b));
const dot = (a, b) => a[0] * b[0] + a[1] * b[1];

/** Return the sides of a ring, each as its start and its end. */
export function sidesOf(ring) {
  return ring.map((start, index) => [start, ring[(index + 1) % ring.length]]);
}

/** A point is inside if a ray from it crosses the rings an odd number of times. */
export function contains(polygon, [x, y]) {
  const isCrossed = ([[x1, y1], [x2, y2]]) =>
    y1 > y !== y2 > y && x < x1 + ((x2 - x1) * (y - y1)) / (y2 - y1);
  return polygon.flatMap(sidesOf).filter(isCrossed).length % 2 === 1;
}

export function distanceToSide([start, end], point) {
  const along = minus(end, start);
  const share = dot(minus(point, start), along) / dot(along, along);
  return distance(point, plus(start, times(along, Math.min(1, Math.max(0, share)))));
}

/** Return the part of a step that is at a right angle to a side. */
export function across([start, end], step) {
  const along = minus(end, start);
  return minus(step, times(along, dot(step, along) / dot(along, along)));
}

/** Return the ring of the rectangle that has this side, and reaches as far from it as the point. */
export function rectangle([start, end], point) {
  const width = across([start, end], minus(point, start));
  return [start, end, plus(end, width), plus(start, width)];
}
