package nvml

// #cgo LDFLAGS: -ldl
// void nvshim_allow_gpu(unsigned minor);
import "C"

// OpenOnly lets NVML open only the GPUs with the given minors, for the rest of this process's
// life. Call it before any other function of this package. nodes.c explains how it works and why
// it is needed.
func OpenOnly(minors []int) {
	for _, minor := range minors {
		C.nvshim_allow_gpu(C.uint(minor))
	}
}
