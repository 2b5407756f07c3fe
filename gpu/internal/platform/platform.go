// Package platform holds what differs between the CPU architectures that have
// an NVIDIA driver. Both are 64-bit and little-endian.
package platform
