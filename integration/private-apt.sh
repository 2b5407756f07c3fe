# shellcheck shell=sh
# The scripts that unpack Debian's packages source this file.

# Usage: private_apt WORK SUITE COMPONENT
# Defines the function apt, which has sources and lists of its own in the new folder WORK, so that
# the machine's stay as they are. The folder is removed when the script ends.
private_apt() {
	work=$1
	mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' || true)}
	if [ -z "$mirror" ]; then
		echo "apt's sources name no Debian mirror: set DEBIAN_MIRROR to the URL of one" >&2
		exit 1
	fi
	rm -rf "$work"
	mkdir -p "$work/lists/partial"
	trap 'rm -rf "$work"' EXIT
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 $3" >"$work/sources.list"
	apt() {
		apt-get --quiet=2 -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::Lists="$work/lists" \
			-o Dir::State::status=/dev/null -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "$@"
	}
	apt update --error-on=any
}
