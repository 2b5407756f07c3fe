#!/bin/sh
# When the package is being removed, dpkg passes "remove" and rpm passes 0, the number of
# versions that will remain installed. Any other argument means an upgrade.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

# Another nvshim may come first on PATH, and the check is about this package's programs.
nvshim=/usr/bin/nvshim
# nvshim uninstall exits with this status when it refuses because of running containers.
refused=3

keep_package() {
	echo "The package stays installed. To remove it regardless, set NVSHIM_FORCE_REMOVAL=1 for the package manager." >&2
	exit 1
}

force=
if [ "$NVSHIM_FORCE_REMOVAL" = 1 ]; then
	force=--force
else
	# containerd loses a running container at its next start if the container's shim is gone.
	$nvshim uninstall --check || keep_package
	for record in /var/lib/containerd-shim-nvidia/plugin/claims/*.claim.json; do
		[ -e "$record" ] || continue
		echo "Pods hold the claims in ${record%/*}, and could not end without nvshim-dra. Drain the node while it runs." >&2
		keep_package
	done
fi

# Docker goes first and alone, so that a problem with containerd cannot leave Docker with a
# default runtime that no longer exists. A container may have started since the check.
docker_report=$($nvshim uninstall --docker $force)
status=$?
# The next command names the runtimes that stay, so they need not be named twice.
printf '%s' "$docker_report" | grep -v -e '^Nothing to change' -e '^The runtime .* stays'
[ $status != $refused ] || keep_package
[ $status = 0 ] || echo "Remove the runtimes that name nvshim-runc from Docker's daemon.json by hand." >&2

# If the handler stayed in containerd's config without the shim, every pod that uses the
# handler would fail to start.
$nvshim uninstall $force
status=$?
[ $status != $refused ] || keep_package
[ $status = 0 ] || echo "If containerd's config still has the handler named nvidia, remove it by hand." >&2

# The units go last, so that a refusal leaves them running.
if [ -d /run/systemd/system ]; then
	systemctl disable --now nvshim-cdi.service nvshim-device-plugin.service nvshim-dra.service
fi
exit 0
