#!/usr/bin/env bash
# usage: base.sh FOLDER
# Makes a Debian root folder that stands in for the Dockerfile's base images, and that can boot.
set -euo pipefail
folder=$1

# shellcheck disable=SC2016  # apt expands these itself
read -r mirror suite < <(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' |
    sort -u | head -1)
rm -rf "$folder" "$folder.new"
mkdir -p "$(dirname "$folder")"
# mmdebstrap mounts the machine's /dev/shm and more in the folder. No such mount may outlive it.
unshare --mount-proc --pid --kill-child mmdebstrap --quiet --variant=essential \
    --include=libpython3-dev,libstdc++6,make,passwd,python3-pip,python3-venv,systemd \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
    "$suite" "$folder.new" "$mirror"
# In Python's official images, pip may install outside a virtual environment.
rm -f "$folder.new"/usr/lib/python3*/EXTERNALLY-MANAGED
mv "$folder.new" "$folder"
