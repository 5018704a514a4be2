#!/bin/sh
# Fills FOLDER/root with Debian's arm64 Python and busybox, and the packages that the tests import.
# usage: root.sh FOLDER PYTHON
set -eu
project=$(realpath "$(dirname "$0")/../..")
python=$2
mkdir -p "$1" && cd "$1"
rm -rf apt root && mkdir -p apt/lists/partial apt/archives/partial root && touch apt/status

# apt keeps its state in this folder, so nothing is installed on this machine.
apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$PWD/apt" \
        -o Dir::State::Lists="$PWD/apt/lists" -o Dir::State::status="$PWD/apt/status" \
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 "$@"
}
apt update
apt install --download-only --no-install-recommends python3 busybox-static libstdc++6
for package in apt/archives/*.deb; do dpkg-deb -x "$package" root; done
rm -rf apt root/usr/share

version=$(readlink root/usr/bin/python3 | sed s/python//)
sed -n '/^dependencies = \[/,/^]/s/^ *"\(.*\)",$/\1/p' "$project/pyproject.toml" >requirements.txt
"$python" -m pip install -q --target root/packages --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    -r requirements.txt pytest hypothesis
rm -rf root/packages/numpy/tests root/packages/numpy/*/tests
# The emulator would take minutes to compile these.
"$python" -m compileall -q "root/usr/lib/python$version" >/dev/null || true
touch root/.complete
