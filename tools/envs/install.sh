#!/bin/sh
# Install exactly the packages in a list, unless DIR already holds them.
#
#   install.sh LIST DIR          DIR becomes a virtual environment
#   install.sh LIST DIR VENV     DIR becomes a folder to put on the PYTHONPATH of VENV
#
# DIR outlives a checkout, so it is compared with LIST by content and not by time.
set -eu
list=$1 dir=$2 venv=${3:-}

mkdir -p "$(dirname "$dir")"
exec 9>"$dir.lock"
flock 9
if cmp -s "$list" "$dir/installed.txt"; then exit 0; fi

echo "Installing $list in $dir"
rm -rf "$dir"
if [ -z "$venv" ]; then
    "${PYTHON:-python3}" -m venv "$dir"
    "$dir/bin/python" -m pip install -q --no-deps --no-compile -r "$list"
else
    "$venv/bin/python" -m pip install -q --no-deps --no-compile -r "$list" --target "$dir"
fi
cp "$list" "$dir/installed.txt"
