const POINTER_RESTS_AFTER = 15000;
const main = document.querySelector("main");
const stale = document.getElementById("stale");
let pointerMovedAt = -Infinity;
addEventListener("pointermove", () => (pointerMovedAt = performance.now()));

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function isInUse(node) {
  return node.matches(":hover, :focus-within") || isSelected(node);
}

// Selected text stays as it is, so that it can be copied. A change of colour is news, and wins.
function isHeld(shown, fresh) {
  if (!shown.matches("tr, .answer, .banner, .note, #links") || !isSelected(shown)) return false;
  return [...fresh.classList].every((name) => shown.classList.contains(name));
}

// While somebody uses a table, its rows keep their order and new ones come last.
function keepOrder(shown, fresh) {
  const byId = new Map([...fresh.rows].map((row) => [row.id, row]));
  const next = (row) => byId.get(row.id) ?? (isInUse(row) ? row.cloneNode(true) : []);
  const [heading] = fresh.rows;
  heading?.after(...[...shown.rows].filter((row) => row.id).flatMap(next));
}

// Changes only what differs, so that focus, scrolling and typed text survive.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (isHeld(shown, fresh)) {
    shown.dataset.held = "";
    return;
  }
  if (shown.matches("tbody") && isInUse(shown)) keepOrder(shown, fresh);
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const kept = keyedChildren(shown);
  const children = [...keyedChildren(fresh)].map(([key, child]) => {
    const same = kept.get(key);
    if (same) update(same, child);
    kept.delete(key);
    return same ?? child;
  });
  kept.forEach((gone) => gone.remove());
  let next = shown.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}

// An element is known by its id or its kind, and a text by the element before it. So a note that
// comes or goes does not make its neighbours look new.
function keyedChildren(parent) {
  const [children, counts] = [new Map(), new Map()];
  let key = "";
  for (const node of parent.childNodes) {
    const kind = node.classList ? node.id || `${node.nodeName}.${node.classList[0]}` : `after ${key}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    key = `${kind} ${counts.get(kind)}`;
    children.set(key, node);
  }
  return children;
}

// Whatever grows or shrinks above the row under the pointer, that row stays where it is.
function keepingPointedRow(change) {
  const row = document.querySelector("tr:hover");
  const top = row?.getBoundingClientRect().top;
  change();
  main.style.translate = "";
  if (!row?.isConnected) return;
  const drift = () => row.getBoundingClientRect().top - top;
  if (scrollY > 0) scrollBy(0, drift());
  // At the top of the page this pushes a new alarm out of view, so a resting pointer gives way.
  if (performance.now() - pointerMovedAt < POINTER_RESTS_AFTER) main.style.translate = `0 ${-drift()}px`;
}

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    keepingPointedRow(() => update(main, fresh.querySelector("main")));
    document.title = fresh.title;
    stale.hidden = true;
  } catch {
    stale.hidden = false;
    document.title = "No answer · allocgate";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
