// The changes that the server has not saved yet.
//
// Each waits in the browser's storage, so it outlives a reload, a closed tab and a killed server. Any tab
// sends all of them, strictly in order: a plot is never ticked in the file without its corrections.

import { ask, reviewId } from "./server.js";

// After these answers, sending the change again would not help.
const FINAL_REFUSALS = [400, 410, 413];

let latestTime = 0;
let sending = Promise.resolve();

export function post(change) {
  latestTime = Math.max(latestTime + 1, Date.now());
  localStorage.setItem(`${prefix()}${latestTime}-${crypto.randomUUID()}`, JSON.stringify(change));
}

export function unsavedCount() {
  return storedKeys().length;
}

/** Send all waiting changes. The promise is rejected if one could not be saved. */
export function flush() {
  sending = sending.then(sendAll, sendAll);
  return sending;
}

async function sendAll() {
  while (unsavedCount()) {
    const [key] = storedKeys();
    try {
      await ask("PUT", `changes/${key.slice(prefix().length)}`, JSON.parse(localStorage.getItem(key)));
    } catch (error) {
      if (FINAL_REFUSALS.includes(error.status)) localStorage.removeItem(key);
      throw error;
    }
    localStorage.removeItem(key);
  }
}

function storedKeys() {
  return Object.keys(localStorage).filter((key) => key.startsWith(prefix())).sort();
}

function prefix() {
  return `change ${reviewId} `;
}
