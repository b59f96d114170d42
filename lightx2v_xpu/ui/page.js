// Shows the server's queue and gallery. The tab holds nothing but which video is open.
// Gradio runs this once, with player.js, and provides `element` and `trigger`.
const BUSY_MS = 400;
const IDLE_MS = 1500;
const CARDS = 24;
const TITLE = "lightx2v-xpu";

const part = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const seen = { revision: null, newest: undefined };
let cards = CARDS;
let open = null;
let chosen = false; // A video that the user picked is not replaced by the next to finish.
let wake = () => {};

async function get(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

// Changes only what differs, so that a button keeps its focus and a click on it is not lost.
function patch(old, next) {
  if (old.isEqualNode(next)) return;
  if (!old.tagName || old.tagName !== next.tagName || old.id !== next.id) return old.replaceWith(next);
  for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, next);
}

function patchChildren(old, next) {
  const ids = new Set([...next.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !ids.has(child.id)) child.remove();
  const [had, wanted] = [[...old.childNodes], [...next.childNodes]];
  wanted.forEach((child, at) => (had[at] ? patch(had[at], child) : old.append(child)));
  had.slice(wanted.length).forEach((child) => child.remove());
}

function draw(id, html) {
  patchChildren(part(id), Object.assign(document.createElement("template"), { innerHTML: html }).content);
}

function markOpen() {
  for (const card of document.querySelectorAll(".card")) card.ariaCurrent = card.dataset.open === open;
}

async function show(name) {
  const html = await (await get(`videos/${encodeURIComponent((open = name))}/view`)).text();
  if (open !== name) return;
  part("viewer").innerHTML = html;
  player(part("viewer").querySelector(".player"));
  markOpen();
}

async function drawGallery() {
  draw("gallery", await (await get(`gallery/${cards}`)).text());
  markOpen();
  const first = document.querySelector(".card");
  if (first && !open) await show(first.dataset.open);
}

async function refresh() {
  const state = await (await get("queue")).json();
  draw("header", state.header);
  draw("queue", state.queue);
  document.title = state.doing ? `${state.doing} · ${TITLE}` : TITLE;
  const before = { ...seen };
  seen.newest = state.newest;
  if (state.newest && before.newest !== undefined && state.newest !== before.newest && !chosen) await show(state.newest);
  if (state.revision !== before.revision) await drawGallery();
  seen.revision = state.revision;
  return state.doing;
}

async function poll() {
  while (!part("header")) await pause(50); // Gradio mounts its components in any order.
  while (element.isConnected) {
    const woken = new Promise((resolve) => (wake = resolve));
    const busy = await refresh().then(
      (doing) => ((part("offline").hidden = true), doing),
      () => {
        part("offline").hidden = false;
        draw("queue", "");
        document.title = TITLE;
      },
    );
    await Promise.race([woken, pause(busy ? BUSY_MS : IDLE_MS)]);
  }
}

// Scrolls only if the top is out of sight or nearly so, as when the columns are stacked.
function reveal(id) {
  const { top } = part(id).getBoundingClientRect();
  if (top < 0 || top > innerHeight / 3) part(id).scrollIntoView();
}

document.addEventListener("lightx2v-submitted", () => {
  chosen = false;
  reveal("output");
  wake();
});

document.addEventListener("click", async ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  if (data.cancel) {
    await fetch(`queue/${data.cancel}/cancel`, { method: "POST" });
    wake();
  } else if (data.open) {
    chosen = true;
    await show(data.open);
    reveal("viewer");
  } else if (data.reuse) {
    trigger("select", { name: data.reuse });
    reveal("form");
  } else if (data.more) {
    cards += CARDS;
    await drawGallery();
  }
});

poll();
