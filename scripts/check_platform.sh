#!/usr/bin/env bash
# Install this checkout on another Python, dependency versions or processor, and run tests there.
#
#   scripts/check_platform.sh 3.11 oldest [pytest arguments]    the lower bounds in pyproject.toml, exactly
#   scripts/check_platform.sh 3.13 newest [pytest arguments]    what pip picks today
#   scripts/check_platform.sh 3.12 aarch64 [pytest arguments]   the newest for Arm, on an emulated Neoverse N1
#
# Python comes from conda-forge, so micromamba is needed. For aarch64, so are Debian's qemu-user and
# libc6-arm64-cross. The environments stay in $PLATFORMS_DIR; delete one to have it made again.
set -euo pipefail
[[ $# -ge 2 && $2 =~ ^(oldest|newest|aarch64)$ ]] || { sed -n '2,9s/^# \?//p' "$0" >&2; exit 2; }
version=$1 kind=$2
shift 2
checkout="$(cd "$(dirname "$0")/.." && pwd)"
prefix="$(realpath -m "${PLATFORMS_DIR:-$checkout/.venv-platforms}")/$version-$kind"
python="$prefix/bin/python"
[[ $kind == aarch64 ]] && python="$prefix/bin/emulated-python"

requirements() {
    python3 - "$checkout/pyproject.toml" "$kind" <<'PYTHON'
import sys, tomllib

project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = project["optional-dependencies"]
for line in project["dependencies"] + extras["tsne"] + extras["nn"] + extras["dev"]:
    unused = ("ruff", "mypy", "import-linter") + ("mkl", "mpi", "numba-cuda", "cuda") * (sys.argv[2] == "aarch64")
    if not line.startswith(unused):
        print(line.replace(">=", "==", 1) if sys.argv[2] == "oldest" else line)
PYTHON
}

install() {
    if [[ $kind == aarch64 ]]; then
        # This machine's pip does the work, which is many times faster than emulating one.
        python3 -m pip install --quiet --no-warn-conflicts --upgrade --no-compile --only-binary :all: --python-version "$version" \
            --platform={manylinux2014,manylinux_2_{17,26,27,28,34}}_aarch64 --target "$prefix/lib/python$version/site-packages" "$@"
    else
        "$python" -m pip install --quiet --no-compile "$@"
    fi
}

if [[ ! -e $prefix/complete ]]; then
    rm -rf "$prefix"
    if [[ $kind == aarch64 ]]; then
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge --platform linux-aarch64 "python=$version"
        # -0 makes the wrapper sys.executable, so that subprocesses are emulated too.
        printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0" "${0%%/*}/python" "$@"\n' >"$python"
        chmod +x "$python"
    else
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=$version" pip
    fi
    requirements >"$prefix/requirements.txt"
    install --requirement "$prefix/requirements.txt"
    touch "$prefix/complete"
fi
install --no-deps --force-reinstall "$checkout"

cd "$prefix"
"$python" -I - <<'PYTHON'
import platform
from importlib.metadata import version

import symgraph as sg
import symgraph.tensor as T

x = T.dvector()
assert sg.function([x], T.grad((x**3).sum(), x))([1, 2]).tolist() == [3, 12]
libraries = (f"{name} {version(name)}" for name in ("numpy", "scipy", "llvmlite", "numba", "sympy", "scikit-learn"))
print(f"Installed and ran on {platform.machine()}, Python {platform.python_version()}", *libraries, sep=", ")
PYTHON
cd "$checkout"
PATH="$prefix/bin:$PATH" exec "$python" -m pytest "$@"
