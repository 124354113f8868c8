// Makes a live element like a freshly rendered one by changing as little as it can, so that focus,
// selected text, open details and scroll positions outlast a refresh. Elements are matched by `id`
// or `data-key`, and only those with neither by their order.

const READERS_OWN = ["open", "data-copied", "data-held"]; // Attributes that the server never sets.

export function morph(live, fresh) {
  if (live.hasAttribute("data-drawn-by-script") || live.isEqualNode(fresh)) return;
  if (live.matches("select:focus")) return; // Its list may be open.
  if (live.matches("pre") && live.toggleAttribute("data-held", isBeingRead(live))) return;

  copyAttributes(live, fresh);
  if (live.matches("[type=checkbox]")) live.checked = fresh.checked;
  morphChildren(live, fresh);
  if (live.hasAttribute("data-follows")) scrollToEnd(live);
}

export function scrollToEnd(box) {
  box.scrollTop = box.scrollHeight;
}

function copyAttributes(live, fresh) {
  for (const name of live.getAttributeNames()) {
    if (!READERS_OWN.includes(name) && !fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
}

// An element that is moved loses its selection, so the text around it gives way instead.
function morphChildren(live, fresh) {
  const unclaimed = Map.groupBy(live.children, identity);
  const twins = new Map([...fresh.children].map((it) => [it, unclaimed.get(identity(it))?.shift()]));
  for (const element of [...unclaimed.values()].flat()) element.remove();

  const focused = document.activeElement;
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, at) => {
    const here = () => live.childNodes[at] ?? null;
    const twin = twins.get(node);
    if (twin) {
      while (isText(here())) here().remove();
      if (here() !== twin) live.insertBefore(twin, here());
      morph(twin, node);
    } else if (isText(node) && isText(here())) {
      if (here().data !== node.data) here().data = node.data;
    } else {
      live.insertBefore(node, here());
      if (!isText(node)) logsIn(node).forEach(scrollToEnd);
    }
  });
  while (live.childNodes.length > wanted.length) live.lastChild.remove();
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const identity = ({ nodeName, id, dataset }) => `${nodeName}#${id || (dataset.key ?? "")}`;

const isText = (node) => node?.nodeType === Node.TEXT_NODE;

const logsIn = (element) =>
  [element, ...element.querySelectorAll("pre")].filter((it) => it.hasAttribute("data-follows"));

function isBeingRead(box) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && box.contains(selection.anchorNode);
  return isSelected || box.scrollHeight - box.scrollTop - box.clientHeight >= 8;
}
