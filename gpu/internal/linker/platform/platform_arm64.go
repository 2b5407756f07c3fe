package platform

const (
	// Triplet names Debian's library folder for this architecture.
	Triplet = "aarch64-linux-gnu"
	// ELFMachine is EM_AARCH64.
	ELFMachine = 183
	// CacheFlags marks a native glibc library in the linker cache.
	CacheFlags = 0x0a03
	// Arch is the architecture's name in musl's and Vulkan's file names.
	Arch = "aarch64"
)

// Char is C's char, whose sign decides how glibc orders non-ASCII names.
type Char = uint8
