#!/usr/bin/env bash
# Installs what is missing, then runs the tests. Arguments go to pytest, with paths from the checkout's root.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
bin=$(bash "$root/scripts/sync_environment.sh" test)
export PATH=$bin:$PATH UV_PROJECT_ENVIRONMENT=${bin%/bin} OMP_NUM_THREADS=1
# Hundreds of test commands import torch and the plugin, and uv installs no bytecode.
unset PYTHONDONTWRITEBYTECODE
if [[ -n ${DIVGEN_DATA:-} && $DIVGEN_DATA != /* ]]; then export DIVGEN_DATA=$PWD/$DIVGEN_DATA; fi
cd "$root"
exec python -m pytest -rsfE --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
