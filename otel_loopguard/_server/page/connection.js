// The WebSocket. The page says what it wants to show, and the server sends that, and then each change to it.

const [FIRST_RETRY_MS, LONGEST_RETRY_MS] = [250, 3000];

let socket;

export const isLive = () => socket?.readyState === WebSocket.OPEN;
export const ask = (question) => isLive() && socket.send(JSON.stringify(question));

/** `onChange` is called when the connection opens or closes. */
export function connect(onMessage, onChange, retryMs = FIRST_RETRY_MS) {
  const url = new URL("ws", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  socket = new WebSocket(url);
  socket.onopen = () => {
    retryMs = FIRST_RETRY_MS;
    onChange();
  };
  socket.onmessage = ({ data }) => onMessage(JSON.parse(data));
  socket.onclose = () => {
    onChange();
    reloadIfSignedOut();
    setTimeout(connect, retryMs, onMessage, onChange, Math.min(2 * retryMs, LONGEST_RETRY_MS));
  };
}

/** A refused WebSocket does not say why, and the server may have come back with another token. */
async function reloadIfSignedOut() {
  const response = await fetch("./", { method: "HEAD" }).catch(() => null);
  if (response?.status === 401) location.reload();
}
