#!/bin/sh
# Prints the version of the checkout, in a form that dpkg and rpm sort from older to newer.
# The version is 1.2.3 at the tag v1.2.3, and 1.2.3+git4.gabcdef0 four commits later.
set -eu
commit=$(git rev-parse --short HEAD 2>/dev/null) || { echo 0.0.0+unknown; exit; }
tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null) || tag=
count=$(git rev-list --count "${tag:+$tag..}HEAD")
version=$(echo "${tag:-v0.0.0}" | sed 's/^v//; s/-/~/g')
[ "$count" = 0 ] || version="$version+git$count.g$commit"
[ -z "$(git status --porcelain --untracked-files=no)" ] || version="$version.dirty"
echo "$version"
