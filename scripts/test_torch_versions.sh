#!/usr/bin/env bash
# Runs the tests on the oldest torch that we support and on the newest that installs, each in a venv of its own.
# Arguments go to pytest. Without any, the parts of the whole suite run at once, as in `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."
status=0
for entry in "oldest torch==2.11.*" "newest torch"; do
    venv=".venv-${entry% *}"
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --upgrade "${entry#* }" --requirement <(grep -v '^torch==' requirements-dev.txt) --editable .
    "$venv/bin/python" -c "import torch; print('torch', torch.__version__)"
    if (($#)); then
        "$venv/bin/pytest" "$@" || status=1
    else
        make test BIN="$venv/bin" READY= PARTS="test-tensors test-models test-rest" || status=1
    fi
done
exit "$status"
