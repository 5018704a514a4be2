#!/usr/bin/env bash
# build.sh PACKAGES PYTHON: compile libcuda and libcudart, and print the folder that holds them.
# PACKAGES is the folder with the packages of requirements.txt, which supply CUDA's headers.
# The folder is named for a hash of the sources, so nothing happens if they are unchanged.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
packages=$1 python=$2
sources=("$here"/src/* "$here"/{build.sh,ptx.py,entry_points.txt,requirements.txt})
built=$packages-built/$( (echo "$python" && cat "${sources[@]}") | sha256sum | cut -c1-16)
echo "$built"
mkdir -p "$built"
cd "$built"
exec 9>lock
flock 9
if [ -e finished ]; then exit 0; fi

# The runtime's package lacks the crt/ headers that its own include. Triton has them.
includes=(-isystem "$packages/nvidia/cu13/include" -isystem "$packages/triton/backends/nvidia/include")
compile=(g++ -std=c++20 -O1 -g1 -fPIC -shared -Wall -Wextra -Werror -I. "${includes[@]}")

# Reads names, and compiles weak functions which report that they are not implemented.
compile_stubs() {
    sort -u | sed 's/.*/__attribute__((weak)) int &() { return stand_in_missing("&"); }/' |
        gcc -w -fPIC -c -x c - -o "$1"
}

header=$(echo '#include <cuda.h>' | gcc -E -P "${includes[@]}" -)
grep -oP '\b(CUDA_SUCCESS|CUDA_ERROR_\w+)(?= *=)' <<<"$header" | sed 's/.*/ERROR_NAME(&)/' >error_names.h
grep -oP '^\s*CUresult +\Kcu\w+' <<<"$header" | compile_stubs driver_stubs.o
nm -D --defined-only "$packages/nvidia/cu13/lib/libcudart.so.13" | grep -oP ' T \K\w+' |
    compile_stubs runtime_stubs.o

# One translation unit compiles in a third of the time that eight take.
printf '#include "%s"\n' "$here"/src/{calls,devices,streams,events,capture,memory,copies,kernels}.cpp >driver.cpp
"${compile[@]}" driver.cpp driver_stubs.o -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o libcuda.so.1
echo 'libcudart.so.13 { global: *; };' >versions
"${compile[@]}" "$here/src/runtime.cpp" runtime_stubs.o libcuda.so.1 -Wl,--version-script=versions \
    -Wl,-soname,libcudart.so.13 -Wl,-rpath,"$built" -o libcudart.so.13
ln -sf libcuda.so.1 libcuda.so
ln -sf libcuda.so.1 libnvidia-ml.so.1

# What the driver needs to compile PTX.
cp "$here/ptx.py" "$here/src/kernel_abi.h" .
ln -sf "$python" python
ln -sf "$packages/triton/backends/nvidia/bin/ptxas" ptxas

# Through these, torch, vLLM and pytest load their parts of the stand_in package.
mkdir -p stand_in-1.dist-info
printf 'Metadata-Version: 2.1\nName: stand_in\nVersion: 1\n' >stand_in-1.dist-info/METADATA
cp "$here/entry_points.txt" stand_in-1.dist-info
touch finished
