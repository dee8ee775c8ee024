const stale = document.getElementById("stale");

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
  const left = [...shown.childNodes];
  for (const child of [...fresh.childNodes]) {
    const at = child.id ? left.findIndex((node) => node.id === child.id) : 0;
    if (left[at]?.nodeName === child.nodeName && left[at].id === child.id) {
      left.splice(0, at).forEach((node) => node.remove());
      update(left.shift(), child);
    } else {
      shown.insertBefore(child, left[0] ?? null);
    }
  }
  left.forEach((node) => node.remove());
}

// Whatever grows or shrinks above the row under the pointer, that row stays where it is.
function keepingPointedRow(change) {
  const row = document.querySelector("tr:hover");
  const top = row?.getBoundingClientRect().top;
  change();
  document.body.style.padding = "";
  if (!row?.isConnected) return;
  const drift = () => row.getBoundingClientRect().top - top;
  // At either end of the page there is nowhere to scroll to, so padding makes room.
  document.body.style.paddingTop = `${Math.max(0, -drift() - scrollY)}px`;
  document.body.style.paddingBottom = `${innerHeight}px`;
  scrollBy(0, drift());
  const below = document.documentElement.scrollHeight - scrollY - innerHeight;
  const needed = Math.max(0, innerHeight - below);
  document.body.style.paddingBottom = scrollY > 0 ? `${needed}px` : "";
}

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    keepingPointedRow(() => update(document.querySelector("main"), fresh.querySelector("main")));
    document.title = fresh.title;
    stale.hidden = true;
  } catch {
    stale.hidden = false;
    document.title = "No answer · allocgate";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
