#!/usr/bin/env bash
# launch.sh RECIPE [OPTION...]: starts run_recipe.py, which validates the options before it installs anything.
root=$(dirname "${BASH_SOURCE[0]}")/../..
python=${UV_PROJECT_ENVIRONMENT:-$root/.venv}/bin/python
[[ -x $python ]] || python=${UV_PYTHON:-$(command -v python3.15 || echo python3)}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; then
    python=$(bash "$root/scripts/sync_environment.sh")/python || exit # reports the remedy
fi
DIVGEN_SYNC_ENVIRONMENT=1 exec "$python" "$root/examples/run_recipe.py" "$@"
