#!/usr/bin/env bash
# usage: image.sh BASE FOLDER, from the top of the checkout.
# Builds deploy/Dockerfile on the root folder BASE, with no Docker engine. FOLDER then holds:
#   root/, image.json                 the daemon's image, and its settings
#   source/dist/, source/wheelhouse/  the wheel, and its dependencies
set -euo pipefail
# The mounts below must not reach the machine, so this runs in namespaces of its own.
[ "${1-}" = --inside ] || exec unshare --mount-proc --pid --kill-child "$0" --inside "$@"
shift
base=$1 folder=$(realpath -m "$2")

rm -rf "$folder"
mkdir -p "$folder"
# buildah's storage and its other state end with the mount namespace.
for place in /run /var/lib /var/tmp; do mount -t tmpfs tmpfs "$place"; done
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=overlay

# pip reaches its index from inside the build as it does from outside.
{
    echo '[global]'
    echo 'cert = /run/certificates.pem'
    python3 -m pip config list | sed -nE "s/^[^.]*\.+(index-url|proxy|trusted-host)='(.*)'/\1 = \2/p" |
        tac | sort -suk1,1
} >/run/pip.conf
volumes=(-v /run/pip.conf:/etc/pip.conf:ro -v /etc/ssl/certs/ca-certificates.crt:/run/certificates.pem:ro)

container=$(buildah from scratch)
buildah add --quiet "$container" "$base" /
buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
buildah commit --quiet --rm "$container" base >/dev/null
sed -nE 's/^FROM (python:\S+).*/\1/p' deploy/Dockerfile | xargs buildah tag base

# One more step hands out the wheel, for the machine that installs it under systemd.
install -d -m 777 "$folder/source"
cat deploy/Dockerfile - >/run/Dockerfile <<'END'
RUN --mount=type=bind,from=wheel,source=/src/dist,target=/wheel cp -r /wheel /run/source/dist \
    && pip download --quiet --no-cache-dir --dest /run/source/wheelhouse /wheel/*.whl
END
buildah build --quiet --pull-never "${volumes[@]}" -v "$folder/source:/run/source" \
    --ignorefile deploy/Dockerfile.dockerignore -f /run/Dockerfile -t shmcache . >/dev/null

container=$(buildah from --pull-never shmcache)
cp -a "$(buildah mount "$container")" "$folder/root"
buildah inspect --type image shmcache >"$folder/image.json.new"
mv "$folder/image.json.new" "$folder/image.json"
