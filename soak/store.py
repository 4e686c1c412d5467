"""The object store: SeaweedFS, which the nodes reach through a relay that has faults."""

import socket
import socketserver
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from threading import Thread
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from .cluster import USERS, give

ENDPOINT = "http://ctl:9000"
SERVER = ("127.0.0.1", 8333)
# The server's own view of its buckets, which needs no key.
FILER = "http://127.0.0.1:8888/buckets/"
THROTTLED = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
FAULTS = ("throttles", "drops requests", "drops answers", "hangs")


def put(url: str, data: bytes) -> None:
    urlopen(Request(url.replace("s3://", FILER), data, method="PUT")).close()


def get(url: str) -> str:
    """Empty if there is no such object."""
    try:
        with urlopen(url.replace("s3://", FILER)) as reply:
            return str(reply.read().decode())
    except HTTPError as error:
        if error.code != 404:
            raise
        return ""


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("", 9000), socketserver.BaseRequestHandler)
        self.fault, self.chance, self.hits, self.random = "", 0.0, 0, Random(0)
        Thread(target=self.serve_forever, daemon=True).start()
        for user in USERS:
            folder = Path(f"/pfs/{user}/.aws")
            folder.mkdir(0o700)
            (folder / "config").write_text(f"[default]\nendpoint_url = {ENDPOINT}\n")
            (folder / "credentials").write_text(
                "[default]\naws_access_key_id = writer\n"
                "aws_secret_access_key = writer-secret\n"
            )
            give(folder, user)

    def finish_request(self, request: object, _: object) -> None:
        assert isinstance(request, socket.socket)
        with socket.create_connection(SERVER) as server:
            answers = Thread(target=self.pass_on, args=(server, request, False))
            answers.start()
            self.pass_on(request, server, True)
            answers.join()

    def strikes(self, fault: str) -> bool:
        strikes = self.fault == fault and self.random.random() < self.chance
        self.hits += strikes
        return strikes

    def pass_on(self, near: socket.socket, far: socket.socket, asks: bool) -> None:
        with suppress(OSError):
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := near.recv(1 << 16):
                if asks and self.strikes("throttles"):
                    near.sendall(THROTTLED)
                    break
                if self.strikes("drops requests" if asks else "drops answers"):
                    far.sendall(data[: len(data) // 2])
                    break
                if self.strikes("hangs"):
                    while self.fault:
                        time.sleep(0.1)
                far.sendall(data)
        for end in (near, far):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
