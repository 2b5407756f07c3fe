// Package platform holds what differs between the CPU architectures that have
// an NVIDIA driver. Both are 64-bit and little-endian.
package platform

// The driver has 32-bit libraries for one architecture only, so on arm64 these
// match nothing.
const (
	// Triplet32 names Debian's folder for them.
	Triplet32 = "i386-linux-gnu"
	// ELFMachine32 is EM_386.
	ELFMachine32 = 3
	// CacheFlags32 marks them in the linker cache.
	CacheFlags32 = 0x0003
)
