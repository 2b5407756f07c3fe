#!/bin/sh
# Usage: NFPM=nfpm pack.sh STAGING OUTPUT VERSION OLDEST_GLIBC
# Builds the .deb, the .rpm, the tarball and their checksums in the folder OUTPUT, from
# the files that `make install PREFIX=/usr` has put in the folder STAGING.
set -eu
export STAGING="$1" VERSION="$3"
output=$2
ARCH=$(go env GOARCH)
GLIBC=$({ echo "GLIBC_$4"; objdump -T "$STAGING/usr/bin/nvshim"; } | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
export ARCH GLIBC

rm -rf "$output"
mkdir -p "$output"
for format in deb rpm; do
	"$NFPM" package --config "$(dirname "$0")/nfpm.yaml" --packager $format --target "$output"
done
tar --create --gzip --owner=0 --group=0 --sort=name --directory "$STAGING/usr" \
	--file "$output/containerd-shim-nvidia-$VERSION-linux-$ARCH.tar.gz" bin lib share
(cd "$output" && sha256sum -- * >SHA256SUMS)
echo "These packages need glibc $GLIBC or later."
