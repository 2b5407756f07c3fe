#!/bin/sh
# Usage: build-guest.sh SUITE ARCHIVE
#
# Packs a Debian system into the tar file ARCHIVE, for `make test-node` to boot. The system has
# systemd, an SSH server and Debian's SELinux policy, and nothing that runs containers.
# This script needs root.
set -eu
suite=$1 archive=$2

mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' || true)}
if [ -z "$mirror" ]; then
	echo "apt's sources name no Debian mirror: set DEBIAN_MIRROR to the URL of one" >&2
	exit 1
fi

trap 'rm -f "$archive.new"' EXIT
# The mount namespace keeps mmdebstrap's mounts off the machine, even if it is killed.
unshare --mount mmdebstrap --mode=root --format=tar --variant=minbase \
	--dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt=force-unsafe-io \
	--include=linux-image-cloud-amd64,systemd-sysv,udev,dbus,libpam-systemd,openssh-server,iproute2,procps,libseccomp2 \
	--include=selinux-policy-default,policycoreutils,auditd,setools \
	--customize-hook="upload $(dirname "$0")/guest-policy.cil /tmp/test-node.cil" \
	--customize-hook='chroot "$1" semodule --noreload --install /tmp/test-node.cil' \
	"$suite" "$archive.new" "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
mv "$archive.new" "$archive"
