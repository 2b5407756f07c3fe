#!/bin/sh
# dpkg says "remove", and rpm how many versions will be left. Anything else is an upgrade.
case $1 in
remove | 0)
	if [ -d /run/systemd/system ]; then
		systemctl disable --now nvshim-cdi.service nvshim-device-plugin.service
	fi
	# A handler without its shim would fail every pod that uses it.
	nvshim uninstall || echo "Take the handler nvidia out of containerd's config by hand." >&2
	;;
esac
exit 0
