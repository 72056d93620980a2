// The server, through the routes that any client uses. Addresses are relative, so a proxy may add a prefix.

export async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key ?? "")) throw new Error("The API key in Settings has a character that is not plain ASCII");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch((cause) => {
    throw new Error("The server cannot be reached", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

// Yields the chunks of a reply.
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection was lost");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
