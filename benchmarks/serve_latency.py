"""What the proxy adds to a passed-through first token: python -m benchmarks.serve_latency

The same streamed requests go in turn to a scripted upstream, and to a proxy that records. They have up to 20 messages,
and no id.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import typer

from tests.agent.scripted import Upstream

TURNS = 10


def first_token_ms(connection: HTTPConnection, messages: list[dict[str, str]]) -> float:
    body = json.dumps({"model": "m", "messages": messages, "stream": True}).encode()
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    while b'"content"' not in (line := response.readline()):
        if not line:
            sys.exit("The stream held no token.")
    elapsed = time.perf_counter() - start
    response.read()
    return 1000 * elapsed


def main(conversations: int = 30) -> None:
    with Upstream() as upstream, tempfile.TemporaryDirectory() as scratch:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        flags = ["--upstream", upstream.url, "--record", str(Path(scratch, "log.sqlite")), "--port", "0"]
        command = [sys.executable, "-m", "pair_agent", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                proxied = HTTPConnection(server.stdout.readline().strip().rpartition("/")[2])
                direct, times = HTTPConnection("127.0.0.1", upstream.server_port), []
                for conversation in range(conversations):
                    messages = [{"role": "system", "content": "Follow the desk's rules. " * 200}]
                    for turn in range(TURNS):
                        messages.append({"role": "user", "content": f"This is turn {turn} of {conversation}. " * 8})
                        times.append([first_token_ms(connection, messages) for connection in (direct, proxied)])
                        messages.append({"role": "assistant", "content": "Hello."})
            finally:
                server.terminate()
    for percentile in (50, 90):
        without, through = np.percentile(times, percentile, axis=0)
        print(f"p{percentile}: {without:.1f} ms direct, {through:.1f} ms proxied: {through - without:+.1f} ms")


if __name__ == "__main__":
    typer.run(main)
