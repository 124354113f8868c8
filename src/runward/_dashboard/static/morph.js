// Makes a live element like a freshly rendered one by changing as little as it can, so that focus,
// selected text, open details and scroll positions outlast a refresh.

export function morph(live, fresh) {
  if (live.nodeType !== Node.ELEMENT_NODE) {
    if (live.data !== fresh.data) live.data = fresh.data;
    return;
  }
  if (live.hasAttribute("data-drawn-by-script") || live.isEqualNode(fresh)) return;
  if (live.matches("select:focus")) return; // Its list may be open.
  if (live.matches("pre") && isSelected(live)) return;

  const follows = live.hasAttribute("data-follows") && isScrolledToEnd(live);
  copyAttributes(live, fresh);
  morphChildren(live, fresh);
  if (follows) live.scrollTop = live.scrollHeight;
}

function copyAttributes(live, fresh) {
  for (const name of live.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
}

function morphChildren(live, fresh) {
  const wanted = [...fresh.childNodes];
  const unclaimed = Map.groupBy(live.childNodes, identity);
  const twins = wanted.map((node) => unclaimed.get(identity(node))?.shift());
  for (const node of [...unclaimed.values()].flat()) node.remove();

  const focused = document.activeElement;
  wanted.forEach((node, at) => {
    const twin = twins[at] ?? node;
    if (live.childNodes[at] !== twin) live.insertBefore(twin, live.childNodes[at] ?? null);
    if (twin !== node) morph(twin, node);
  });
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName}#${node.id ?? ""}`;

const isScrolledToEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;

function isSelected(element) {
  const selection = getSelection();
  return !selection.isCollapsed && element.contains(selection.anchorNode);
}
