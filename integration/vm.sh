#!/usr/bin/env bash
# Runs a command as root in an emulated x86-64 machine that has cgroup v2 with all
# controllers, and exits with its status. The machine sees this one's files read-only,
# and has no network.
#
# usage: vm.sh GUEST COMMAND...
# GUEST holds Debian's kernel and busybox-static packages, unpacked.
set -euo pipefail
guest=$1
shift

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
initramfs=$work/initramfs
mkdir -p "$initramfs/host"
busybox=$(find "$guest" -type f -path '*/bin/busybox')
cp "$busybox" "$initramfs/"

kernel=$(echo "$guest"/boot/vmlinuz-*)
modules=$(/sbin/modprobe --config /dev/null --dirname "$guest" --set-version "${kernel##*/vmlinuz-}" --show-depends --all virtio_pci 9pnet_virtio 9p overlay |
	awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
{
	echo '#!/busybox sh'
	for module in $modules; do
		cp "$module" "$initramfs/"
		echo "/busybox insmod /${module##*/}"
	done
	cat <<-'END'
		/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
		/busybox mount -t proc proc /host/proc
		/busybox mount -t sysfs sysfs /host/sys
		# The second processor starts late, because QEMU 7.2 can crash if it runs while devices are set up.
		echo 1 >/host/sys/devices/system/cpu/cpu1/online
		/busybox mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
		/busybox mount -t devtmpfs dev /host/dev
		/busybox mount -t tmpfs run /host/run
		/busybox cp /busybox /command /host/run/
		# chroot would not do: the test bed calls pivot_root, and makes user namespaces.
		exec /busybox switch_root /host /bin/bash /run/command
	END
} >"$initramfs/init"
chmod +x "$initramfs/init"

cat >"$initramfs/command" <<END
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run
sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control &&
	cd ${PWD@Q} && ${*@Q}
echo \$? >/dev/ttyS1
/run/busybox poweroff -f
END
(cd "$initramfs" && find . | "$busybox" cpio -o -H newc 2>/dev/null) >"$work/initrd"

qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4G -nodefaults -display none -no-reboot \
	-kernel "$kernel" -initrd "$work/initrd" -append 'console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off maxcpus=1' \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
	-serial stdio -serial "file:$work/status" </dev/null
status=$(tr -dc 0-9 <"$work/status")
exit "${status:?the machine stopped before the command ended}"
