"""An S3 server on loopback that only lists: any bucket has so many empty objects.

many_keys.py PORT KEYS
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PORT, KEYS = map(int, sys.argv[1:])
PAGE = 1000


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        first = int(query.get("continuation-token", 0))
        end = min(first + PAGE, KEYS)
        text = "".join(
            f"<Contents><Key>{first:08}/sample_{number:08}.bin</Key><Size>0</Size>"
            f'<ETag>"{number:032}"</ETag>'
            "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            for number in range(first, end)
        )
        if end < KEYS:
            text += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        body = f"<ListBucketResult><Name>many</Name>{text}</ListBucketResult>".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
