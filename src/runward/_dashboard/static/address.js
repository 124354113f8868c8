// The address holds all of a page's state, so that any view can be reloaded and linked.

export const parameters = (name) => new URLSearchParams(location.search).getAll(name);

export function setParameter(name, ...values) {
  const url = new URL(location);
  url.searchParams.delete(name);
  for (const value of values) if (value !== "") url.searchParams.append(name, value);
  history.replaceState(null, "", url);
}

export function toggleParameter(name, value, isOn) {
  const others = parameters(name).filter((other) => other !== value);
  setParameter(name, ...others, ...(isOn ? [value] : []));
}
