#!/bin/sh
# Usage: HELM=helm SOURCE_DATE_EPOCH=SECONDS chart.sh CHART OUTPUT VERSION REPOSITORY TAG
# Packages the chart in the folder CHART into the folder OUTPUT. The package gets the given
# version, and its values name the released image in place of the one that `make image` builds.
set -eu
chart=$1 output=$2 version=$3 repository=$4 tag=$5

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R "$chart/." "$copy"
# One chart has the image's repository as a value and takes the tag from its appVersion. The other
# has the image's whole name. sed keeps the comments, which are the values' documentation.
sed -E -i -e "s|^( *repository: \"?)localhost/nvshim|\1$repository|" \
	-e "s|^(image: )localhost/nvshim(-device-plugin):local|\1$repository\2:$tag|" "$copy/values.yaml"
if ! grep -q -F -e "repository: $repository" -e "repository: \"$repository" -e "image: $repository-device-plugin:$tag" "$copy/values.yaml"; then
	echo "$chart/values.yaml does not name the image localhost/nvshim where $0 looks for it: update the script" >&2
	exit 1
fi
find "$copy" -exec touch --date="@$SOURCE_DATE_EPOCH" {} +
"$HELM" package "$copy" --version "$version" --app-version "$tag" --destination "$output"
