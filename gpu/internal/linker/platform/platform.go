// Package platform holds what differs between the CPU architectures that have
// an NVIDIA driver. Both are 64-bit and little-endian.
package platform

// These constants describe 32-bit x86 libraries. The driver has no 32-bit libraries for
// arm64, so the constants match nothing there.
const (
	// Triplet32 names Debian's folder for 32-bit libraries.
	Triplet32 = "i386-linux-gnu"
	// ELFMachine32 is EM_386.
	ELFMachine32 = 3
	// CacheFlags32 marks a 32-bit library in the linker cache.
	CacheFlags32 = 0x0003
)
