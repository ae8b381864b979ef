#!/usr/bin/env bash
# Runs a model across two network namespaces joined by a veth pair, and compares its text with one
# process's. Needs root and `kvffi` on the PATH. It changes nothing outside its own namespaces.
set -euo pipefail

here=kvffi-here-$$ there=kvffi-there-$$
ask=(kvffi generate "Why is the sky blue?" --max-tokens 32)
workers=()

clean_up() {
  for worker in "${workers[@]}"; do kill "$worker" 2>/dev/null || true; done
  ip netns delete "$here" || true
  ip netns delete "$there" || true
}
trap clean_up EXIT

expected=$("${ask[@]}") # also downloads the model, which the namespaces could not

ip netns add "$here"
ip netns add "$there"
ip link add wire netns "$here" type veth peer name wire netns "$there"
ip -n "$here" address add 10.77.0.1/24 dev wire
ip -n "$there" address add 10.77.0.2/24 dev wire
for namespace in "$here" "$there"; do
  ip -n "$namespace" link set lo up
  ip -n "$namespace" link set wire up
done
export UCX_TLS=tcp,self # or MPI would notice the one machine, and use shared memory

for split in "--stages 2" "--shards 3"; do
  for _ in $(seq 2 "${split#* }"); do
    ip netns exec "$there" kvffi worker 10.77.0.1:7400 --threads 1 &
    workers+=($!)
  done
  # shellcheck disable=SC2086
  text=$(ip netns exec "$here" "${ask[@]}" $split --listen 10.77.0.1:7400 --threads 1)
  for worker in "${workers[@]}"; do wait "$worker"; done
  workers=()
  [[ $text == "$expected" ]] || { echo "$split: another text: $text" >&2; exit 1; }
  echo "$split: the same text, $(ip netns exec "$here" cat /sys/class/net/wire/statistics/rx_bytes) bytes received so far"
done
