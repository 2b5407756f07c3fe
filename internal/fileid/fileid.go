// Package fileid tells a file from an earlier one at the same path, with one system call.
package fileid

import "golang.org/x/sys/unix"

// ID changes when a file is replaced or written to. It is zero for a missing file.
type ID struct {
	inode   uint64
	changed unix.Timespec
}

// Of returns the present ID of the file at path.
func Of(path string) ID {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return ID{inode: stat.Ino, changed: stat.Mtim}
}
