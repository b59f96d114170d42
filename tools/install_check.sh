#!/usr/bin/env bash
# Installs the committed tree in four ways, each into a new environment outside the checkout, and runs the demo there.
# `make install-check` runs all four; name some in ARGS to run only those.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$checkout" source
python -m build --outdir dist source >build.log  # the sdist, then a wheel from it

for way in ${@:-sdist wheel git no-compiler}; do
    echo "== $way"
    make -s -C source VENV="$scratch/env" "$scratch/env/.torch"
    case $way in
        sdist) env/bin/pip install -q --no-cache-dir dist/*.tar.gz ;;
        wheel) env/bin/pip install -q dist/*.whl ;;
        git) env/bin/pip install -q --no-cache-dir "git+file://$checkout" ;;
        no-compiler) CC=false CXX=false env/bin/pip install -q --no-cache-dir dist/*.tar.gz ;;
        *) echo "no way called $way: choose from sdist, wheel, git and no-compiler" >&2 && exit 2 ;;
    esac
    export LIGHTX2V_XPU_CACHE=$scratch/env/cache
    env/bin/lightx2v-xpu demo --output "$way.mp4"
    test -s "$way.mp4"
    if [ "$way" = no-compiler ]; then
        env/bin/lightx2v-xpu doctor --device cpu | grep "the CPU kernel was not built"
    else
        env/bin/python -c 'import torch, lightx2v_xpu; lightx2v_xpu.sdp(*torch.ones(3, 1, 8, 1, 64).half(), backend="cpu")'
    fi
    rm -rf env
done
echo "All installed and ran"
