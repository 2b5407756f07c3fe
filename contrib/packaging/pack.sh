#!/bin/sh
# Usage: NFPM=nfpm SOURCE_DATE_EPOCH=SECONDS pack.sh STAGING OUTPUT VERSION ARCH OLDEST_GLIBC
# Builds the .deb, the .rpm, the tarball and their checksums in the folder OUTPUT, from
# the files that `make install PREFIX=/usr` has put in the folder STAGING.
set -eu
export STAGING="$1" VERSION="$3" ARCH="$4" LC_ALL=C
output=$2
needs=$(readelf --version-info "$STAGING/usr/bin/nvshim")
GLIBC=$(echo "GLIBC_$5 $needs" | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
export GLIBC

# The builder's umask and clock must leave no trace.
chmod -R u=rwX,go=rX "$STAGING"
find "$STAGING" -exec touch --no-dereference --date="@$SOURCE_DATE_EPOCH" {} +

rm -rf "$output"
mkdir -p "$output"
for format in deb rpm; do
	"$NFPM" package --config "$(dirname "$0")/nfpm.yaml" --packager $format --target "$output"
done
tar --create --gzip --owner=0 --group=0 --numeric-owner --sort=name --directory "$STAGING/usr" \
	--file "$output/containerd-shim-nvidia-$VERSION-linux-$ARCH.tar.gz" bin lib share
(cd "$output" && sha256sum -- * >SHA256SUMS)
echo "These packages need glibc $GLIBC or later."
