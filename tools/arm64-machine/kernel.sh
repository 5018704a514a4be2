#!/bin/sh
# Builds FOLDER/Image from Debian's kernel source, as Debian ships no kernel with 64 KiB pages.
# usage: kernel.sh FOLDER
set -eu
config=$(realpath "$(dirname "$0")/kernel.config")
mkdir -p "$1" && cd "$1"
rm -rf source && mkdir source && cd source

apt-get download -qq "$(apt-cache depends linux-source | awk '/Depends: linux-source-/ {print $2}')"
dpkg-deb -x ./*.deb package
tar -x --strip-components 1 --exclude drivers/gpu/drm/amd/include \
    -f package/usr/src/linux-source-*.tar.xz
export ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
make -s tinyconfig >/dev/null
scripts/kconfig/merge_config.sh .config "$config" >/dev/null
if grep ^CONFIG "$config" | grep -vxFf .config; then
    echo "error: the kernel does not accept the options above" >&2
    exit 1
fi
make -s -j "${JOBS:-$(nproc)}" Image
mv arch/arm64/boot/Image ..
cd .. && rm -rf source
