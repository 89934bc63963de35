#!/usr/bin/env bash
# Installs this checkout, fairseq and torch with uv, at the versions in requirements.lock, and prints the
# environment's bin directory. It needs no network when nothing is missing.
#
#   bash scripts/sync_environment.sh [EXTRA]
set -euo pipefail

fail() { echo "error: $*" >&2; exit 1; }
is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=${UV_PROJECT_ENVIRONMENT:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
python=${UV_PYTHON:-$(command -v python3.15 || echo python3)}
cd "$root"

if [[ -x $venv/bin/python ]] && ! is_supported "$venv/bin/python"; then
    fail "$venv has a Python older than 3.15. Remove it, or set UV_PROJECT_ENVIRONMENT to another directory."
fi
if [[ ! -x $venv/bin/uv ]]; then
    is_supported "$python" || fail "$python is not Python 3.15 or later. Set UV_PYTHON to the path of one."
    echo "Creating $venv. The first run downloads torch and compiles fairseq, in about three minutes." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --constraint requirements.lock uv >&2
fi

# With CUDA_HOME set, fairseq would compile kernels that the plugin never calls. uv would rebuild the
# checkout on every run if it were an argument, so it is passed as a requirements file.
env -u CUDA_HOME CFLAGS="${CFLAGS:--O2 -g0}" CXXFLAGS="${CXXFLAGS:--O2 -g0}" \
    "$venv/bin/uv" pip install --quiet --python "$venv" --requirements - \
    --constraints requirements.lock --build-constraints requirements.lock <<<"-e .[fairseq${1:+,$1}]" ||
    fail "uv failed, as shown above. fairseq needs a C++ compiler and Python's headers."
echo "$venv/bin"
