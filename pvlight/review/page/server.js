// Talking to `pvlight check`.
//
// The token comes in the fragment of the address. It is kept in the browser's storage, where a tab that is
// still open finds the new token once a restarted server has opened another tab.

/** The name under which this review's token and unsaved changes are stored. */
export let reviewId;

export class ServerError extends Error {
  /** `status` is that of the response, or 0 if there was none. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function signIn() {
  reviewId = sessionStorage.getItem("review") ?? localStorage.getItem("review");
  const key = location.hash.slice(1) || storedToken();
  history.replaceState(null, "", "/");
  const { token, review } = await (await send("POST", "/sign-in", key)).json();
  reviewId = review;
  sessionStorage.setItem("review", review);
  localStorage.setItem("review", review);
  localStorage.setItem(`token ${review}`, token);
}

export async function ask(method, path, body) {
  return (await send(method, `/api/${path}`, storedToken(), body)).json();
}

export async function fetchPicture(number) {
  const response = await send("GET", `/api/plots/${number}/picture`, storedToken());
  return createImageBitmap(await response.blob());
}

function storedToken() {
  return localStorage.getItem(`token ${reviewId}`);
}

async function send(method, path, token, body) {
  const headers = {
    Authorization: `Bearer ${encodeURIComponent(token)}`,
    "Content-Type": "application/json",
  };
  let response;
  try {
    response = await fetch(path, { method, headers, body: JSON.stringify(body) });
  } catch {
    const cure = `Run the same command again. If it prints another port, add --port ${location.port}.`;
    throw new ServerError(`The server has stopped. ${cure}`, 0);
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: response.statusText }));
    throw new ServerError(error, response.status);
  }
  return response;
}
