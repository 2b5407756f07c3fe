#!/bin/sh
# Usage: CRANE=crane HELM=helm publish.sh RELEASE CHART_REGISTRY [HELM_FLAG...]
# Pushes the images in the folder RELEASE under the names that they were built with, and then the
# charts that refer to them. crane and helm must be logged in to the registries.
set -eu
release=$1 charts=$2
shift 2

(cd "$release" && sha256sum --check --quiet SHA256SUMS)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for archive in "$release"/*.oci.tar; do
	layout=$work/$(basename "$archive")
	mkdir "$layout"
	tar --extract --file "$archive" --directory "$layout"
	name=$(sed -E 's/.*"io.containerd.image.name":"([^"]*)".*/\1/' "$layout/index.json")
	case $name in
	localhost/*)
		echo "$name names no registry: build the release again with IMAGE_REPOSITORY set" >&2
		exit 1
		;;
	esac
	"$CRANE" push "$layout" "$name"
done
for chart in "$release"/*.tgz; do
	"$HELM" push "$chart" "oci://$charts" "$@"
done
