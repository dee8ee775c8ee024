const stale = document.getElementById("stale");

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // Someone may be copying an error.
    if (getSelection().isCollapsed) {
      const offsets = [...document.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
      document.querySelector("main").replaceWith(fresh.querySelector("main"));
      document.querySelectorAll(".scroll").forEach((table, i) => (table.scrollLeft = offsets[i]));
    } else {
      document.getElementById("pace").textContent = "paused while text is selected";
    }
    document.title = fresh.title;
    stale.hidden = true;
  } catch {
    stale.hidden = false;
    document.title = "No answer · allocgate";
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
