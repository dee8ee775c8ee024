const stale = document.getElementById("stale");

// Changes only what differs, so that focus, selection, scrolling and typed text survive.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  // These rows change with every call, so an id in them could never be copied.
  const selection = getSelection();
  if (shown.id === "recent" && !selection.isCollapsed && selection.containsNode(shown, true)) {
    shown.classList.add("held");
    return;
  }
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

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    update(document.querySelector("main"), fresh.querySelector("main"));
    document.title = fresh.title;
    stale.hidden = true;
  } catch {
    stale.hidden = false;
    document.title = "No answer · allocgate";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
