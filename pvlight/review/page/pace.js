// How long the rest of the check will take, at the pace so far.

// These count as a few plots of their own, until the person's pace is known.
const USUAL_SECONDS = { plot: 3, square: 8 };
const USUAL_WEIGHT = 5;
// A longer time is a break.
const LONGEST_SECONDS = 45;

export class Pace {
  #seconds = { plot: [], square: [] };
  #lastTime = performance.now();

  restart() {
    this.#lastTime = performance.now();
  }

  /** Note that a plot of this kind was checked. */
  count(kind) {
    this.#seconds[kind].push(Math.min((performance.now() - this.#lastTime) / 1000, LONGEST_SECONDS));
    this.restart();
  }

  minutesFor(plots) {
    const [plot, square] = ["plot", "square"].map((kind) => {
      const times = [...this.#seconds[kind], ...Array(USUAL_WEIGHT).fill(USUAL_SECONDS[kind])];
      return (sum(times) / times.length) * plots.filter((one) => one.kind === kind).length;
    });
    return Math.ceil((plot + square) / 60);
  }
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
