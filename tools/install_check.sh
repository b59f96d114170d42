#!/usr/bin/env bash
# Installs the committed tree in four ways into a new environment outside the checkout, and runs the demo there.
# `make install-check` runs all four; name some in ARGS to run only those.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$checkout" source
python -m build --sdist --outdir dist source >build.log
make -s -C source torch VENV="$scratch/env"
install="env/bin/pip install -q --no-cache-dir"

for way in ${@:-sdist wheel git no-compiler}; do
    echo "== $way"
    case $way in
        sdist) $install dist/*.tar.gz ;;
        wheel) source/tools/wheel.sh linux && $install source/dist/*.whl ;;
        git) $install "git+file://$checkout" ;;
        no-compiler) CC=false CXX=false $install "git+file://$checkout" ;;
        *) echo "no way called $way: choose from sdist, wheel, git and no-compiler" >&2 && exit 2 ;;
    esac
    export LIGHTX2V_XPU_CACHE=$scratch/cache-$way
    if [ "$way" = no-compiler ]; then
        env/bin/lightx2v-xpu demo --frames 9 --output "$way.mp4"
        env/bin/lightx2v-xpu doctor --device cpu | grep "the CPU kernel was not built"
    else
        # A back end that is named serves the calls or raises, so a kernel that does not load fails here.
        env/bin/lightx2v-xpu demo --frames 9 --output "$way.mp4" --device cpu --backend cpu
    fi
    test -s "$way.mp4"
    env/bin/pip uninstall -qy lightx2v-xpu
done
echo "All installed and ran"
