package nvml

// #cgo LDFLAGS: -ldl
// void nvshim_allow_gpu(unsigned minor);
import "C"

// OpenOnly keeps NVML from opening any GPU but those with the given minors, for the rest
// of this process's life. It must precede the other functions. nodes.c says how and why.
func OpenOnly(minors []int) {
	for _, minor := range minors {
		C.nvshim_allow_gpu(C.uint(minor))
	}
}
