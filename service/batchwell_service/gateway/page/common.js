// Everything from the gateway enters the page as a text node, never as markup.

export const byId = (id) => document.getElementById(id);

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export async function ask(route, seconds) {
  const token = sessionStorage.getItem("batchwell-token");
  const response = await fetch(route, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(seconds * 1000),
  }).catch(() => {
    throw new Error("the gateway does not answer");
  });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  const message = refusal.error?.message ?? `the gateway answers with HTTP ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status, code: refusal.error?.code });
}

// Changes only what differs, so that a selection, a tooltip and a scrolled place all survive.
export function show(id, ...children) {
  patchChildren(byId(id), element("div", "", ...children));
}

export function showNotes(id, lines) {
  show(id, ...lines.map((line) => element("p", "", line)));
}

function patchChildren(shown, wanted) {
  const nodes = [...wanted.childNodes];
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
  nodes.forEach((node, place) => {
    const old = shown.childNodes[place];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) patch(old, node);
  });
}

function patch(old, node) {
  if (old instanceof Text) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name === "style") old.style.cssText = value; // the page's policy forbids the attribute
    else old.setAttribute(name, value);
  }
  patchChildren(old, node);
}
