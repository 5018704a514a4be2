#!/bin/sh
# Runs pytest on an emulated machine that is laid out like a GB200: arm64 with 64 KiB pages, two
# NUMA nodes with a CPU each, and a third with memory only. FOLDER is where kernel.sh and root.sh
# have built.
# usage: run.sh FOLDER PYTHON PYTEST_ARGUMENT...
set -eu
here=$(realpath "$(dirname "$0")")
folder=$1 python=$2
shift 2
cd "$here/../.."
build=$PWD/build/arm64-machine

# The extension uses Python's limited API, so this machine's headers serve.
cmake=$(dirname "$python")/cmake
"$cmake" -S . -B "$build/native" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DPython_EXECUTABLE="$python" -DSHMCACHE_WERROR=ON \
    >/dev/null
"$cmake" --build "$build/native" -- -s >/dev/null

rm -rf "$build/files" && mkdir -p "$build/files/project"
git ls-files -co --exclude-standard shmcache tests pyproject.toml |
    cpio -pd --quiet "$build/files/project"
cp "$build/native/_native.abi3.so" "$build/files/project/shmcache"
cp -r "$(dirname "$python")"/../lib/python*/site-packages/shmcache-*.dist-info "$build/files/project"
cp "$here/init" "$build/files"
printf '"%s"\n' "$@" >"$build/files/project/arguments"
for tree in "$folder/root" "$build/files"; do
    (cd "$tree" && find . | cpio -o -H newc -R 0:0 --quiet)
done >"$build/initramfs"

qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp sockets=2 -m 7G \
    -object memory-backend-ram,id=m0,size=3G -numa node,memdev=m0,cpus=0 \
    -object memory-backend-ram,id=m1,size=2G -numa node,memdev=m1,cpus=1 \
    -object memory-backend-ram,id=m2,size=2G -numa node,memdev=m2 \
    -display none -nic none -serial stdio -monitor none -no-reboot \
    -kernel "$folder/Image" -initrd "$build/initramfs" -append "quiet panic=-1" </dev/null |
    tee "$build/console"
rm "$build/initramfs"
grep -q "^pytest ended with status 0" "$build/console"
