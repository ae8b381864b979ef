#!/usr/bin/env bash
# Installs the committed tree as a user would, from a git URL and as a wheel built from the sdist,
# and runs each outside the checkout. It compiles the library twice, so CI leaves it out.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv venv
venv/bin/pip install --quiet "pip>=25.1"

check() {
  for imports in "tvm" "tvm, kvffi" "kvffi, tvm"; do
    KVFFI_DEVICE=cpu venv/bin/python -c "
import $imports
caches = tvm.get_global_func('tvm.contrib.vllm.allocate_kv_cache')(128, 2, 8, 16, 4)
assert tuple(caches[3].shape) == (4, 8, 128, 16)"
  done
  venv/bin/kvffi generate "What is the capital of France?" --max-tokens 16 | grep Paris
}

venv/bin/pip install --quiet build "kvffi[llm] @ git+file://$repository@$(git -C "$repository" rev-parse HEAD)"
check

git clone --quiet "$repository" clone
venv/bin/python -m build --outdir dist clone >build.log
venv/bin/pip install --quiet --force-reinstall --no-deps dist/kvffi-*-py3-none-*.whl
check
