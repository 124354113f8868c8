// The token is kept in localStorage, which no other port of this host can read or is sent.

const KEY = "runward-token";

export const keepToken = (token) => localStorage.setItem(KEY, token);

export const authorization = () => `Bearer ${localStorage.getItem(KEY) ?? ""}`;

export const fetchWithToken = (url, options) =>
  fetch(url, { ...options, headers: { Authorization: authorization() } });
