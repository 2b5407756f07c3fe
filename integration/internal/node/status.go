package node

import (
	"fmt"
	"os"
	"strings"
)

// StatusField returns the number after key in /proc/<pid>/status, or 0.
func StatusField(pid int, key string) (value int) {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(content), "\n"+key+":")
	_, _ = fmt.Sscan(rest, &value)
	return value
}
