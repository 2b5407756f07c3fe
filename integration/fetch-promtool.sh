#!/bin/sh
# Usage: fetch-promtool.sh SUITE VERSION FILE
#
# Unpacks promtool from the prometheus package of a Debian suite. conda-forge's package lacks the
# tool, and a build from source takes several minutes.
set -eu
suite=$1 version=$2 file=$3

. "$(dirname "$0")/private-apt.sh"
work=$file.new
private_apt "$work" "$suite" main
cd "$work"
# The pattern leaves Debian's own revision open.
apt download "prometheus=$version+*"
dpkg --extract prometheus_*.deb root
mv root/usr/bin/promtool "$file"
