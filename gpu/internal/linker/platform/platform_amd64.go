package platform

const (
	// Triplet names Debian's library folder for this architecture.
	Triplet = "x86_64-linux-gnu"
	// ELFMachine is EM_X86_64.
	ELFMachine = 62
	// CacheFlags marks a native glibc library in the linker cache.
	CacheFlags = 0x0303
	// Arch is the architecture's name in musl's and Vulkan's file names.
	Arch = "x86_64"
)

// Char is C's char, whose sign decides how glibc orders non-ASCII names.
type Char = int8
