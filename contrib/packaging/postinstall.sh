#!/bin/sh
# Installing enables nothing. An upgrade restarts those units that run.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	systemctl try-restart nvshim-cdi.service nvshim-device-plugin.service
fi
exit 0
