#!/bin/sh
# Usage: fetch-driver.sh SUITE BRANCH FOLDER
#
# Unpacks the user-space packages of the NVIDIA driver in a Debian suite into FOLDER. The files
# are under NVIDIA's licence: they are for tests, and go into no commit, package or image.
set -eu
suite=$1 branch=$2 folder=$3

. "$(dirname "$0")/private-apt.sh"
work=$folder.new
private_apt "$work" "$suite" non-free
mkdir "$work/packages"

# The largest libraries (OptiX, ray tracing, NVVM) and the firmware are left out, since each
# test copies the driver. So is nvidia-modprobe, which would load modules into this kernel.
cd "$work/packages"
apt download nvidia-smi nvidia-driver-bin nvidia-cuda-mps libnvidia-ml1 libcuda1 libnvidia-cfg1 libnvidia-ptxjitcompiler1 \
	libnvidia-encode1 libnvcuvid1 libnvidia-opticalflow1 libnvidia-allocator1 libnvidia-api1 nvidia-opencl-icd \
	libglx-nvidia0 libegl-nvidia0 libnvidia-glcore libnvidia-eglcore nvidia-vulkan-common nvidia-vulkan-icd nvidia-egl-common
if [ "$branch" -ge 550 ]; then
	apt download libnvidia-gpucomp
fi
if ! ls libnvidia-ml1_"$branch".*.deb >/dev/null 2>&1; then
	echo "Debian $suite no longer has driver $branch: change the suite or the branch in the Makefile" >&2
	exit 1
fi
for package in *.deb; do
	dpkg --extract "$package" "$work/root"
done
rm -rf "$work/root/usr/share/doc" "$folder"
mv "$work/root" "$folder"
