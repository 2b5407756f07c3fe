#!/bin/sh
# Usage: vuln.sh GOVULNCHECK DATABASE ARGUMENT...
# Runs govulncheck. If it could not check anything, says so, since that is neither a finding nor a pass.
set -u
govulncheck=$1 database=$2
shift 2

unchecked() {
	echo "Nothing was checked, because the vulnerability database $database cannot be reached or read." >&2
	echo "Run this on a machine that can reach it, or set VULNDB to a copy of it, such as file:///srv/vulndb." >&2
	exit 1
}

# govulncheck would take an empty folder for a database without vulnerabilities.
case $database in
file://*) [ -f "${database#file://}/index/modules.json" ] || unchecked ;;
esac

report=$("$govulncheck" -db "$database" "$@" 2>&1)
status=$?
printf '%s\n' "$report"
case $status:$report in
1:*"fetching vulnerabilities"* | 1:*"creating client"*) unchecked ;;
esac
exit $status
