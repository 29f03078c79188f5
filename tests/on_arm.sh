#!/bin/sh
# Run the compiler's tests on an emulated 64-bit Arm processor. Needs qemu-aarch64-static (Debian's qemu-user-static),
# micromamba and pip. The Arm Python and its packages go into $ARM_ROOT, once.
set -eu
root=${ARM_ROOT:-$PWD/.venv-arm}

if [ ! -e "$root/ready" ]; then
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --no-pyc --platform linux-aarch64 --prefix "$root" \
        --channel conda-forge python=3.11 libstdcxx 'sysroot_linux-aarch64>=2.28'
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --target "$root/lib/python3.11/site-packages" \
        numpy llvmlite pytest hypothesis
    touch "$root/ready"
fi

# The tests that start another Python are left out: the kernel cannot run an Arm program by itself.
exec qemu-aarch64-static -cpu neoverse-n1 -L "$root/aarch64-conda-linux-gnu/sysroot" "$root/bin/python" -m pytest -q \
    -p no:cacheprovider tests/compiler --ignore-glob '*/test_thread*.py' -k "not executable" "$@"
