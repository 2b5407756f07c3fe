#!/bin/sh
# When the package is being removed, dpkg passes "remove" and rpm passes 0, the number of
# versions that will remain installed. Any other argument means an upgrade.
case $1 in
remove | 0)
	if [ -d /run/systemd/system ]; then
		systemctl disable --now nvshim-cdi.service nvshim-device-plugin.service
	fi
	# Docker goes first and alone, so that a problem with containerd cannot leave Docker with a
	# default runtime that no longer exists.
	docker_report=$(nvshim uninstall --docker) || echo "Remove the runtimes that name nvshim-runc from Docker's daemon.json by hand." >&2
	# The next command names the runtimes that stay, so they need not be named twice.
	printf '%s' "$docker_report" | grep -v -e '^Nothing to change' -e '^The runtime .* stays'
	# If the handler stayed in containerd's config without the shim, every pod that uses the
	# handler would fail to start.
	nvshim uninstall || echo "If containerd's config still has the handler named nvidia, remove it by hand." >&2
	;;
esac
exit 0
