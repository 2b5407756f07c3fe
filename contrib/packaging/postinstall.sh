#!/bin/sh
# Installing the package enables no unit. An upgrade restarts the units that are running.
# dpkg also runs this script after a refused removal, which must disturb nothing.
if [ "$1" != abort-remove ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	systemctl try-restart nvshim-cdi.service nvshim-device-plugin.service nvshim-dra.service
fi
exit 0
