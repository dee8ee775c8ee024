#!/usr/bin/env python3
"""Gets one match a game server from allocgate. docs/guide.md walks through it."""

import argparse
import http.client
import json
import random
import ssl
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# A load balancer's error, unavailable, out of time.
PASSING_FAULTS = (502, 503, 504)
CONTENTION = 409
NO_SERVER = 429
# The `code` of the one 409 that no retry can mend: the party does not fit.
DOES_NOT_FIT = 9
# Lets the gateway fail over after a wait, and answer before the socket times out.
MARGIN_SECONDS = 5


class Failure(Exception):
    """The gateway refused for good, or the time for retries ran out."""


@dataclass(frozen=True)
class Server:
    name: str
    address: str
    port: int
    cluster: str
    replayed: bool
    handle: str  # Keep it with the match, and never send it to players.


@dataclass(frozen=True)
class Gateway:
    address: str
    tls: ssl.SSLContext
    retry_seconds: float

    def allocate(self, match_id: str, fleet: str, wait_seconds: int) -> Server:
        request = {
            "multiClusterSetting": {"enabled": True},
            "gameServerSelectors": [{"matchLabels": {"agones.dev/fleet": fleet}}],
        }
        headers = {
            # Every retry sends the same key and request, and so gets the same server.
            "idempotency-key": match_id,
            "allocgate-wait": f"{wait_seconds}s",
            "grpc-timeout": f"{wait_seconds + MARGIN_SECONDS}S",
        }
        response, server = self._call(
            "POST",
            "/gameserverallocation",
            headers,
            body=json.dumps(request),
            retry_on=(*PASSING_FAULTS, CONTENTION, NO_SERVER),
            timeout=wait_seconds + MARGIN_SECONDS + 1,
        )
        return Server(
            name=server["gameServerName"],
            address=server["address"],
            port=server["ports"][0]["port"],
            cluster=response.headers["allocgate-cluster"],
            replayed="allocgate-replayed" in response.headers,
            handle=response.headers["allocgate-allocation"],
        )

    def release(self, handle: str) -> None:
        """Gives a server back. 404 means that it has gone already."""
        self._call("DELETE", f"/allocations/{handle}", {}, done=(202, 404))

    def _call(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: str | None = None,
        timeout: float = 30,
        done: tuple[int, ...] = (200,),
        retry_on: tuple[int, ...] = PASSING_FAULTS,
    ) -> tuple[http.client.HTTPResponse, Any]:
        """Repeats the call while it gets no answer, or a status in `retry_on`."""
        give_up_at = time.monotonic() + self.retry_seconds
        backoff = 0.2
        while True:
            pause = random.uniform(backoff / 2, backoff)
            # A busy matchmaker keeps a pool of connections open instead.
            connection = http.client.HTTPSConnection(
                self.address, context=self.tls, timeout=timeout
            )
            try:
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            except ssl.SSLCertVerificationError as error:
                raise Failure(str(error)) from error
            except (OSError, http.client.HTTPException) as error:
                problem = f"no answer: {error}"
            else:
                if response.status in done:
                    return response, json.loads(text or "{}")
                problem = f"{response.status}: {text}"
                if response.status not in retry_on or (
                    response.status == CONTENTION
                    and json.loads(text)["code"] == DOES_NOT_FIT
                ):
                    raise Failure(problem)
                pause += float(response.getheader("retry-after", "0"))
            finally:
                connection.close()
            if time.monotonic() + pause > give_up_at:
                raise Failure(problem)
            print(f"retrying after {problem}", file=sys.stderr)
            time.sleep(pause)
            backoff = min(2 * backoff, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match_id")
    parser.add_argument("--gateway", default="127.0.0.1:8443", help="host:port")
    parser.add_argument(
        "--certs",
        type=Path,
        default="certs/client",
        help="a folder with ca.crt, tls.crt and tls.key",
    )
    parser.add_argument("--fleet", default="arena", help="a Fleet's name (arena)")
    parser.add_argument("--wait", type=int, default=20, help="seconds, for each call")
    parser.add_argument("--retry-for", type=float, default=60, help="seconds")
    parser.add_argument("--decline", action="store_true", help="give the server back")
    args = parser.parse_args()

    tls = ssl.create_default_context(cafile=args.certs / "ca.crt")
    tls.load_cert_chain(args.certs / "tls.crt", args.certs / "tls.key")
    gateway = Gateway(args.gateway, tls, args.retry_for)
    try:
        server = gateway.allocate(args.match_id, args.fleet, args.wait)
        print(json.dumps(asdict(server)))
        if args.decline:
            gateway.release(server.handle)
    except Failure as failure:
        sys.exit(f"{args.match_id}: {failure}")


if __name__ == "__main__":
    main()
