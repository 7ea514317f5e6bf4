#!/usr/bin/env bash
# Shows devwatch stopping one leaking script, and carrying another to its end. `make demo` runs it.
set -euo pipefail

examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d "$examples/../.demo-XXXXXX") # not in /tmp, which may be a tmpfs
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

echo "== 1. An unchanged script leaks. devwatch saves its work and stops it before the limit."
status=0
devwatch exec --limit 600MiB -- python "$examples/train.py" --leak 8 || status=$?
if [ "$status" -ne 75 ]; then
  echo "Expected exit status 75, and got $status." >&2
  exit 1
fi

echo
echo "== 2. A script that calls devwatch.resume leaks more than its limit, and finishes over several tries."
devwatch exec --limit 600MiB --restarts 9 -- python "$examples/resumable.py" --leak 3 | tee rescued.txt

echo
echo "== 3. The same script with no leak and no devwatch."
python "$examples/resumable.py" | tee undisturbed.txt

echo
if [ "$(grep '^weights' rescued.txt)" != "$(grep '^weights' undisturbed.txt)" ]; then
  echo "The weights differ." >&2
  exit 1
fi
echo "After $(grep -c '^starting' rescued.txt) tries the weights are equal, bit for bit."
