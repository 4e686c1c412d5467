"""One plain TLS stream between two nodes: `receive PEM OUT` on one, `send HOST FILE` on the other."""

import io
import os
import socket
import ssl
import sys
import time

PORT, CHUNK = 61000, 1 << 20


def receive(pem: str, out: str) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with socket.create_server(("", PORT)) as server, open(out, "wb") as file:
        stream = tls.wrap_socket(server.accept()[0], server_side=True)
        buffer, began = memoryview(bytearray(CHUNK)), time.monotonic()
        reader = io.BufferedReader(stream.makefile("rb", buffering=0), CHUNK)
        while count := reader.readinto(buffer):
            file.write(buffer[:count])
    print(time.monotonic() - began)


def send(host: str, path: str) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    while (plain := socket.socket()).connect_ex((host, PORT)):
        time.sleep(0.05)
    with tls.wrap_socket(plain) as stream, open(path, "rb", buffering=0) as file:
        buffer = memoryview(bytearray(CHUNK))
        while count := file.readinto(buffer):
            stream.sendall(buffer[:count])
        # Closing with a session ticket unread would reset the connection.
        socket.socket.shutdown(stream, socket.SHUT_WR)
        while os.read(stream.fileno(), CHUNK):
            pass


{"receive": receive, "send": send}[sys.argv[1]](*sys.argv[2:])
