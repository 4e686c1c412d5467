#!/bin/bash
# Starts SeaweedFS as an S3 server at http://127.0.0.1:8333, and returns once it takes uploads,
# after about 15 s. It prints the server's process id. Run it in a network namespace that leads
# nowhere else, such as that of tools/cluster.sh. Needs root.
#
#   s3-server.sh [DIR]      DIR gets the data and the log (default: a new temporary folder)
#
#   WEED   the program (default: where tools/conda.sh installs it)
#
# The key `writer`, with the secret `writer-secret`, may do anything. The key `reader`, with
# `reader-secret`, may read and list. The buckets are `private`, and `public`, which anyone may read.
set -euo pipefail
weed=${WEED:-/var/cache/sstage/seaweedfs/bin/weed}
dir=${1:-$(mktemp -d)}

# The server's own ports ask for no key.
if [ -n "$(PATH=$PATH:/usr/sbin:/sbin ip route show default)" ]; then
    echo "s3-server.sh: run this in a network namespace of its own" >&2
    exit 2
fi
mkdir -p "$dir"
cd "$dir"
cat >users.json <<'END'
{"identities": [
  {"name": "writer", "credentials": [{"accessKey": "writer", "secretKey": "writer-secret"}],
   "actions": ["Admin", "Read", "List", "Write"]},
  {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": "reader-secret"}],
   "actions": ["Read", "List"]},
  {"name": "anonymous", "actions": ["Read:public", "List:public"]}
]}
END
# A new server is slow to make volumes, so it is given some empty ones.
for volume in private_1 public_2 3; do
    printf '\3\0\0\0\0\0\0\0' >$volume.dat
    : >$volume.idx
done
# With the usual gRPC port, release 4.18 reconnects to itself, and may then spin on every core.
# It puts sockets with fixed names in /tmp, so DIR becomes its /tmp.
unshare --mount sh -c 'mount --bind . /tmp && cd /tmp && exec "$@"' sh \
    env -i HOME=/tmp "$weed" -logtostderr server -dir=/tmp -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.telemetry=false -master.peers=none -master.port.grpc=19334 \
    -master.volumeSizeLimitMB=1024 \
    -volume.max=64 -volume.minFreeSpace=0 -volume.preStopSeconds=0 \
    -s3 -s3.config=users.json -s3.port.iceberg=0 </dev/null &>log &
server=$!

# Prints the status of a request: PORT METHOD PATH BODY.
status() (
    exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
    printf '%s %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' "$2" "$3" "${#4}" "$4" >&3
    read -r -t 30 _ code _ <&3
    echo "$code"
) 2>/dev/null

await() {
    until [[ $(status "$@") == 20? ]]; do
        if ! kill -0 $server 2>/dev/null || ((SECONDS > 100)); then
            echo "s3-server.sh: the server did not start" >&2
            tail -n 20 log >&2
            kill -KILL $server
            exit 1
        fi
        sleep 0.1
    done
}

# The filer needs no signature. A bucket is a folder of it.
for bucket in private public; do
    await 8888 PUT /buckets/$bucket/first x
    await 8888 DELETE /buckets/$bucket/first ''
done
await 8333 GET /public ''
echo $server
