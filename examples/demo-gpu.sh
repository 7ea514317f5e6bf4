#!/usr/bin/env bash
# Shows one long batch killing a script, and the same script surviving it. `make demo-gpu` runs it.
set -euo pipefail

python=$(realpath --no-symlinks "$(command -v "${1:-python}")")
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d "$examples/../.demo-XXXXXX") # not in /tmp, which may be a tmpfs
trap 'rm -rf "$scratch"' EXIT
cp "$examples"/*.py "$scratch"
cd "$scratch"

echo "== 1. On $("$python" -c "import torch; print(torch.cuda.get_device_name())"), one long batch kills the script."
if "$python" long_batch.py 2>error.txt || ! grep -o 'CUDA out of memory. Tried to allocate [0-9.]* .iB' error.txt; then
  cat error.txt >&2
  echo "Expected it to run out of GPU memory." >&2
  exit 1
fi

echo
echo "== 2. The same script, with RAM to overflow into."
"$python" -m devwatch exec --spill 512MiB -- "$python" long_batch.py | tee spilled.txt

echo
echo "== 3. With room on the GPU, and no devwatch."
export SIMULATED_GPU_BYTES=$((2 << 30)) # a real GPU is large already
"$python" long_batch.py --roomy | grep '^weights' | tee roomy.txt

echo
if [ "$(grep '^weights' spilled.txt)" != "$(cat roomy.txt)" ]; then
  echo "The weights differ." >&2
  exit 1
fi
echo "The weights are equal, bit for bit."
