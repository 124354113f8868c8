// Shows the text at this address as it arrives, since a log may be long.

import { fetchWithToken } from "./token.js";

const shown = new WritableStream({ write: (text) => document.getElementById("text").append(text) });
const response = await fetchWithToken(location.href);
await response.body.pipeThrough(new TextDecoderStream()).pipeTo(shown);
