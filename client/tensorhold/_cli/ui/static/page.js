// Keeps each panel up to date. The URL's query is the page's whole state, and `tensorhold ui` renders the panels.

const PAUSE_MS = 1000;
const REST_FOR_EACH_MS_OF_WORK = 10; // so that a costly panel, such as a huge tensor's, takes little of the server's time

const search = document.getElementById("search");
let navigation = new AbortController();

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Replacing a panel would spoil a click that has begun in it, or a selection.
function isInUse(panel) {
  const selection = getSelection();
  return panel.matches(":active") || (!selection.isCollapsed && panel.contains(selection.anchorNode));
}

function replace(panel, html) {
  const focused = panel.contains(document.activeElement) && document.activeElement.textContent;
  panel.innerHTML = html; // the templates have escaped every name, and the page's policy allows no inline script
  [...panel.querySelectorAll("a")].find((link) => link.textContent === focused)?.focus({ preventScroll: true });
}

async function keepFresh(panel, signal) {
  let shown = null;
  let stamp = null;
  panel.ariaBusy = "true";
  while (!signal.aborted) {
    const started = performance.now();
    let workMs = 0;
    if (shown === null || !(document.hidden || isInUse(panel))) {
      try {
        const headers = stamp ? { "If-None-Match": stamp } : {};
        const response = await fetch(`panels/${panel.dataset.panel}${location.search}`, { headers, signal });
        const html = await response.text();
        if (response.ok) workMs = performance.now() - started; // waiting for a server that is away is no work
        document.getElementById("gone").hidden = response.status !== 403;
        if (response.status === 200 || response.status >= 500) {
          if (html !== shown) replace(panel, html);
          [shown, stamp] = [html, response.headers.get("ETag")];
        }
        panel.ariaBusy = "false";
      } catch {
        if (!signal.aborted) document.getElementById("gone").hidden = false;
      }
    }
    await sleep(Math.max(PAUSE_MS, REST_FOR_EACH_MS_OF_WORK * workMs));
  }
}

function show() {
  navigation.abort();
  navigation = new AbortController();
  if (search && search !== document.activeElement) {
    search.value = new URLSearchParams(location.search).get("search") ?? "";
  }
  for (const panel of document.querySelectorAll("[data-panel]")) keepFresh(panel, navigation.signal);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (link?.pathname === location.pathname && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    show();
  }
});

let typing;
search?.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    const url = new URL(location);
    url.searchParams.set("search", search.value);
    url.searchParams.delete("page");
    history.replaceState(null, "", url);
    show();
  }, 150);
});

addEventListener("popstate", () => {
  search?.blur();
  show();
});
show();
