#!/bin/sh
# Usage: fetch-driver.sh SUITE BRANCH FOLDER
#
# Unpacks the user-space packages of the NVIDIA driver in a Debian suite into FOLDER. apt gets
# sources and lists of its own, so the machine's stay as they are. The files are under NVIDIA's
# licence: they are for tests, and go into no commit, package or image.
set -eu
suite=$1 branch=$2 folder=$3

mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' || true)}
if [ -z "$mirror" ]; then
	echo "apt's sources name no Debian mirror: set DEBIAN_MIRROR to the URL of one" >&2
	exit 1
fi

work=$folder.new
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/packages"
trap 'rm -rf "$work"' EXIT
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite non-free" >"$work/sources.list"
apt() {
	apt-get --quiet=2 -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null -o Dir::State::Lists="$work/lists" \
		-o Dir::State::status=/dev/null -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "$@"
}
apt update --error-on=any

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
