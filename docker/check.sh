#!/bin/bash
# Builds the image with buildah, which needs no container engine, and tries it. Run it as root, on Linux.
#
#   docker/check.sh               on the Dockerfile's own base image
#   docker/check.sh --debootstrap on a minimal Debian made here, for machines that reach no image registry
#   docker/check.sh ROOT_FOLDER   on such a system that was made earlier
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf --one-file-system "$scratch"' EXIT
# Containers under other user ids must reach their files in it.
chmod 755 "$scratch"
export BUILDAH_ISOLATION=chroot
buildah=(buildah --storage-driver vfs --root "$scratch/storage" --runroot "$scratch/run")

step() { printf '\n== %s\n' "$*"; }
fail() { echo "failed: $*" >&2; exit 1; }

if command -v hadolint >/dev/null; then
    step Linting
    hadolint "$source/docker/Dockerfile"
else
    step "Not linting: hadolint is not installed"
fi

arguments=()
[ -z "${PIP_INDEX_URL:-}" ] || arguments+=(--build-arg PIP_INDEX_URL)
if [ $# -gt 0 ]; then
    step Making a base
    root=$1
    if [ "$root" = --debootstrap ]; then
        root=$scratch/root
        debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root" >/dev/null
        rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    fi
    base=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$base" "$root" /
    # A package mirror may have a certificate that only this machine trusts.
    "${buildah[@]}" add --quiet "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
    "${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$base"
    "${buildah[@]}" commit --quiet --rm --format docker "$base" partita-base
    arguments+=(--build-arg BASE=localhost/partita-base)
fi

step Building
"${buildah[@]}" build --quiet --format docker "${arguments[@]}" --file "$source/docker/Dockerfile" --tag partita "$source"
"${buildah[@]}" images --format '{{.Name}} {{.Size}}'
container=$("${buildah[@]}" from localhost/partita)
mkdir -m 1777 "$scratch/data" "$scratch/work"
mounts=(--volume "$scratch/data:/data" --volume "$scratch/work:/work")
inside() { "${buildah[@]}" run "${mounts[@]}" "$container" "$@"; }
setting() { "${buildah[@]}" inspect --type image --format "{{range .Docker.Config.$1}}{{.}} {{end}}" partita; }
read -ra default_command <<<"$(setting Entrypoint) $(setting Cmd)"
read -ra health_check <<<"$(setting Healthcheck.Test)"

step "It runs as a user who is not root, and can't change the install"
[ "$(inside id -u)" = 10001 ] || fail "the user id is not 10001"
if inside touch /opt/partita/bin/x 2>/dev/null; then fail "the install can be written"; fi

step Its init adopts and reaps orphans
read -ra entrypoint <<<"$(setting Entrypoint)"
# shellcheck disable=SC2016
inside "${entrypoint[@]:0:${#entrypoint[@]}-1}" sh -ec 'orphan=$(sleep 60 >/dev/null & echo $!)
    grep -q "^PPid:.$PPID$" "/proc/$orphan/status"
    kill "$orphan"
    sleep 3
    test ! -e "/proc/$orphan"' || fail "an orphan was not reaped"

step It serves by default, but not to everyone without a token
refusal=$(inside "${default_command[@]}" 2>&1) && fail "it started without a token"
grep PARTITA_TOKEN <<<"$refusal"
# These containers share the machine's network, so the server stays on loopback.
port=$(inside python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"${buildah[@]}" config --env PARTITA_HOST=127.0.0.1 --env "PARTITA_PORT=$port" --env PARTITA_TOKEN=check "$container"
if inside "${health_check[@]:1}" 2>/dev/null; then fail "it is healthy with no server"; fi
# shellcheck disable=SC2016
inside sh -c 'echo $$ >server.pid && exec "$@"' - "${default_command[@]}" 2>"$scratch/server.log" &
running=$!
for _ in $(seq 60); do inside "${health_check[@]:1}" 2>/dev/null && break; sleep 1; done
server=$(<"$scratch/work/server.pid")
inside "${health_check[@]:1}" || fail "it is not healthy: $(<"$scratch/server.log")"

call() { curl --silent --show-error --fail-with-body --noproxy '*' --header 'Authorization: Bearer check' "$@"; }
cd "$scratch/work"
call --output model.onnx "127.0.0.1:$port/v1/examples/two-branches.onnx"
call --output devices.yaml "127.0.0.1:$port/v1/examples/two-branches.devices.yaml"
call --output reply.json -F model=@model.onnx -F devices=@devices.yaml -F partitioner=cost-based "127.0.0.1:$port/v1/partitions"
chmod a+r model.onnx devices.yaml
kill "$server"
server=
wait "$running" || fail "the server did not stop cleanly"

step The command partitions and verifies a model, and agrees with the server
inside partita partition model.onnx --devices devices.yaml --partitioner cost-based --out bundle
inside partita verify bundle --model model.onnx
cmp reply.json bundle/plan.json

step So it does under a user id that the image has never heard of, with no home
"${buildah[@]}" config --user 54321:54321 --env HOME=/nonexistent "$container"
[ "$(inside id -u)" = 54321 ] || fail "the user id is not 54321"
inside partita partition model.onnx --devices devices.yaml --partitioner cost-based --out other
inside partita verify other --model model.onnx
cmp bundle/plan.json other/plan.json

step The report and the rewrites find their libraries
inside partita report other --out report.html
inside partita partition model.onnx --devices devices.yaml --rewrite --out rewritten

step The search has its compiled loop, and the image has no compiler
inside python3 -c 'import inspect
from partita.partitioners.search.annealer.loader import markov_chain_class
assert not inspect.isfunction(markov_chain_class().anneal)' || fail "the loop runs as Python"
if inside python3 -c 'import ziglang' 2>/dev/null; then fail "Zig stayed in the image"; fi
python_program='import json
nodes = [{"name": f"n{n}", "op": "op", "inputs": [f"t{n // 2}"], "outputs": [f"t{n + 1}"],
          "cost_ms": {"npu": 1 + n * n % 7 / 3, "cpu": 3.1}} for n in range(40)]
json.dump({"inputs": ["t0"], "outputs": [f"t{n}" for n in range(20, 41)], "nodes": nodes}, open("tree.json", "w"))'
inside python3 -c "$python_program"
echo 'devices: [{name: npu, count: 3, ops: "*", launch_ms: 0.4}, {name: cpu, ops: "*"}]' >tree.yaml
chmod a+r tree.yaml
inside partita partition tree.json --devices tree.yaml --partitioner cost-based --effort 0.01 --out tree

step Passed
