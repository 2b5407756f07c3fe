package shim

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/atomicwriter"
	"golang.org/x/sys/unix"

	"nvshim/shim/internal/runcargs"
)

// ReportHookFailure is for an OCI hook that is about to fail. runc quotes a hook's stderr in its own
// error, but crun discards it and reports only the exit status. If stderr is discarded,
// ReportHookFailure therefore puts the message where the runtime's own errors go: on the runtime's
// stderr, and in its log.
//
// It ignores its own errors, because the container fails to start either way.
func ReportHookFailure(message string) {
	stderr, _ := os.Stderr.Stat()
	null, _ := os.Stat(os.DevNull)
	if !os.SameFile(stderr, null) {
		return
	}
	runtime := os.Getppid()
	commandLine, _ := os.ReadFile("/proc/" + strconv.Itoa(runtime) + "/cmdline")
	args := strings.Split(strings.TrimSuffix(string(commandLine), "\x00"), "\x00")
	call, _ := runcargs.Parse(args[1:])
	if call.Bundle == "" {
		// The parent is not an OCI runtime that is making a container.
		return
	}
	writeToStderrOf(runtime, message+"\n")
	logAsLastError(call, message)
}

// writeToStderrOf borrows the process's descriptor. Opening it again through /proc would fail for a
// socket, and in a file the process would overwrite the text.
func writeToStderrOf(pid int, text string) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(process)
	stderr, err := unix.PidfdGetfd(process, unix.Stderr, 0)
	if err != nil {
		return
	}
	defer unix.Close(stderr)
	_, _ = unix.Write(stderr, []byte(text))
}

// logAsLastError adds the message to the runtime's log. Engines show the user only the last error
// in that log, and crun has yet to add its line about the exit status. So the log is replaced by a
// new file, which leaves crun writing to the old one.
//
// That is done only to a log in a folder that is named after the container, as the engines' are.
// Any other log may be shared with other processes, and gets the message appended.
func logAsLastError(call runcargs.Call, message string) {
	info, err := os.Lstat(call.Log)
	if err != nil || !info.Mode().IsRegular() {
		return
	}
	if !slices.Contains(strings.Split(call.Log, "/"), call.ID) {
		appendToLog(call, message)
		return
	}
	if earlier, err := os.ReadFile(call.Log); err == nil {
		_ = atomicwriter.WriteFile(call.Log, append(earlier, logLine(call.LogFormat, message)...), info.Mode().Perm())
	}
}
