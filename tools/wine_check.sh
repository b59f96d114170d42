#!/usr/bin/env bash
# Installs the Windows wheel from dist/ under Wine, with no compiler, and runs the commands and the kernel tests there.
# `make wine-check` runs all four; name some in ARGS to run only those. Needs root, Debian 12 and micromamba.
# Everything is unpacked under build/wine. Wine is Debian sid's: Debian 12's lacks functions that Python and Rust call.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD folder=$PWD/build/wine
root=$folder/root wine=/usr/lib/x86_64-linux-gnu/wine
version=${WINDOWS_PYTHON:-3.14} # the newest that conda-forge has for Windows
wheel=$(ls -t "$checkout"/dist/*-win_amd64.whl | sed -n 1p)

python_exe() (
    export WINEPREFIX=/prefix WINEDEBUG=-all WINEPATH='Z:\python;Z:\python\Library\bin' XDG_RUNTIME_DIR=/tmp LANG=C.UTF-8
    export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b' # NumPy needs Microsoft's C library
    export KMP_AFFINITY=disabled                                       # Wine has no NUMA calls for torch's OpenMP
    export LIGHTX2V_XPU_CACHE='Z:\project\cache' HF_HUB_OFFLINE=1
    unset CI PYTHONDONTWRITEBYTECODE PIP_FIND_LINKS
    unshare --mount sh -ec 'for each in dev proc sys; do mount --rbind "/$each" "$0/$each"; done
        exec unshare --root="$0" --wd=/project "$@"' "$root" "$wine/wine" /python/python.exe "$@" </dev/null 2>&1 |
        sed -u "/^Wine cannot find the FreeType/,+3d"
)

unpack_wine() (
    mkdir -p "$folder"/apt/{lists,archives}/partial "$root"/{dev,proc,sys,tmp,etc,project,prefix}
    cd "$folder/apt" && touch status
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sid.list
    apt=(apt-get -qq -oDir::{Etc::sourcelist="$PWD/sid.list",Etc::sourceparts=-,{State,Cache}="$PWD"})
    apt+=(-oDir::State::status="$PWD/status" -oAPT::Sandbox::User=root)
    "${apt[@]}" update
    "${apt[@]}" download wine64 wine-common libwine libz-mingw-w64 libc6 libc-bin libgcc-s1 libunwind8 liblzma5 zlib1g
    for package in *.deb; do dpkg-deb --extract "$package" "$root"; done
    cd "$folder" && rm -r apt && ln -sfn usr/lib "$root/lib" && ln -sfn usr/lib64 "$root/lib64"
    zlib=$root/usr/x86_64-w64-mingw32/lib/zlib1.dll # marked as libwine's own installer marks it
    { head -c 64 "$zlib"; printf 'Wine builtin DLL'; head -c 16 /dev/zero; tail -c +97 "$zlib"; } \
        >"$root$wine/x86_64-windows/zlib1.dll"
    # Windows grants AMX unasked, and Linux does not.
    cc -shared -fPIC -xc - -o "$root/amx.so" <<<'long syscall(long, ...);
        __attribute__((constructor)) static void allow_amx(void) { syscall(158, 0x1023, 18); }'
    echo /amx.so >"$root/etc/ld.so.preload"
    cp --parents /etc/ssl/certs/ca-certificates.crt "$root" # which variables such as SSL_CERT_FILE may name
)

install_python() {
    CONDA_OVERRIDE_WIN=10 micromamba create -qy -r "$folder/mamba" -p "$root/python" --platform win-64 \
        -c conda-forge "python=$version" pip
    rm -r "$folder/mamba"
}

# This machine's pip fetches what the wheel needs. Its --platform alone would still read conditions as they hold here.
install_libraries() {
    local as_windows="import platform, runpy
platform.system, platform.python_version = lambda: 'Windows', lambda: '$version.0'
platform.python_version_tuple = lambda: platform.python_version().split('.')
runpy.run_module('pip', run_name='__main__')"
    python -c "$as_windows" install -qq --no-compile --platform win_amd64 --python-version "$version" \
        --only-binary=:all: --target "$folder/libraries" "$wheel" colorama hypothesis pytest pytest-timeout
    rm -r "$folder"/libraries/{bin,lightx2v_xpu*}
    cp -alf "$folder"/libraries/. "$root/python/Lib/site-packages" && rm -r "$folder/libraries"
}

for step in unpack_wine install_python install_libraries; do
    [ -e "$folder/$step.done" ] || { $step; touch "$folder/$step.done"; }
done

rm -rf "$root/project" && mkdir "$root/project"
cp -r "$wheel" pyproject.toml tests tools "$root/project"
python_exe -m pip uninstall -qy lightx2v-xpu
python_exe -m pip install -q --no-index --no-warn-script-location "$(basename "$wheel")"

for part in ${@:-doctor demo generate kernels}; do
    echo "== $part"
    case $part in
        doctor) python_exe -m lightx2v_xpu doctor --full ;;
        demo) python_exe -m lightx2v_xpu demo --frames 9 --backend cpu ;;
        generate)
            for preset in exact fast fastest; do
                python_exe -m lightx2v_xpu generate "a red heart moves right" --frames 9 --steps 10 --preset $preset \
                    --model 'Z:\python\Lib\site-packages\lightx2v_xpu\assets\shapes' --output $preset.mp4
                test -s "$root/project/$preset.mp4"
            done
            ;;
        kernels) # but for those on real tensors, which download a model
            python_exe -m pytest -q -p no:cacheprovider tests/backends/test_{kernels,cpu_sparse}.py \
                tests/choice/test_isolation.py -k "(cpu-a or test_cpu_sparse or test_isolation) and not real_tensors"
            ;;
        *) echo "no part called $part: choose from doctor, demo, generate and kernels" >&2 && exit 2 ;;
    esac
done
echo "All ran under Wine"
