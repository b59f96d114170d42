#!/usr/bin/env bash
# Builds into dist/ a wheel with the CPU kernel inside, for every Python and torch. Runs on x86-64 Linux.
# Usage: make wheel-linux, or make wheel-windows
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p dist

build() { python -m build --outdir "$scratch" . >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2 && exit 1; }; }

linux() {
    build
    if ! python -m zipfile -l "$scratch"/*.whl | grep _cpu_kernel.so >/dev/null; then
        cat "$scratch/log" >&2 && echo "The CPU kernel did not compile: install g++." >&2 && exit 1
    fi
    # torch has loaded its own OpenMP by then, and two would fight for the cores.
    auditwheel repair --exclude libgomp.so.1 --wheel-dir dist "$scratch"/*.whl 2>&1 | tail -n 1
}

windows() {
    local mingw=x86_64-w64-mingw32-g++-posix
    command -v $mingw >/dev/null || { echo "Install MinGW: apt-get install g++-mingw-w64-x86-64-posix" >&2 && exit 1; }
    CC=false CXX=false build
    wheel unpack --dest "$scratch/tree" "$scratch"/*.whl >/dev/null
    rm "$scratch"/*.whl
    local tree=("$scratch"/tree/*)
    # GCC 12 passes AMX's strides as `long`, which has 32 bits on Windows.
    sed 's/(long)/(long long)/' "$($mingw -print-file-name=include)/amxtileintrin.h" >"$scratch/amxtileintrin.h"
    # GCC cannot align the stack past 16 bytes there, yet spills vectors with moves that need it (GCC bug 54412).
    $mingw -I"$scratch" -std=c++17 -O2 -fopenmp -fno-strict-aliasing -Wa,-muse-unaligned-vector-move \
        -shared -static -s csrc/cpu/*.cpp -o "$tree/lightx2v_xpu/backends/_cpu_kernel.pyd"
    # Its runtime is linked in, and asks for this notice.
    cp /usr/share/doc/mingw-w64-common/copyright "$(echo "$tree"/*.dist-info)/licenses/MinGW-w64"
    wheel pack --dest-dir "$scratch" "$tree" >/dev/null
    mv -v "$scratch/$(wheel tags --remove --platform-tag win_amd64 "$scratch"/*.whl)" dist
}

case ${1-} in
    linux | windows) "$1" ;;
    *) echo "Usage: $0 linux|windows" >&2 && exit 2 ;;
esac
