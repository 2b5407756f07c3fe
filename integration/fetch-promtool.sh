#!/bin/sh
# Usage: fetch-promtool.sh SUITE VERSION FILE
#
# Unpacks promtool from the prometheus package of a Debian suite. conda-forge's package lacks the
# tool, and a build from source takes several minutes. apt gets sources and lists of its own, so the
# version does not depend on the machine's distribution.
set -eu
suite=$1 version=$2 file=$3

mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' || true)}
if [ -z "$mirror" ]; then
	echo "apt's sources name no Debian mirror: set DEBIAN_MIRROR to the URL of one" >&2
	exit 1
fi

work=$file.new
rm -rf "$work"
mkdir -p "$work/lists/partial"
trap 'rm -rf "$work"' EXIT
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$work/sources.list"
apt() {
	apt-get --quiet=2 -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::Lists="$work/lists" \
		-o Dir::State::status=/dev/null -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "$@"
}
apt update --error-on=any
cd "$work"
# The pattern leaves Debian's own revision open.
apt download "prometheus=$version+*"
dpkg --extract prometheus_*.deb root
mv root/usr/bin/promtool "$file"
