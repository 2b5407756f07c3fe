// Command api prints a snapshot of the exported API of the Go module in a
// directory. Its test compares this module with the snapshot of the last
// release, which `make api-snapshot` writes.
package main

import (
	"fmt"
	"os"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: api MODULE-DIRECTORY")
		os.Exit(2)
	}
	source, err := snapshot(os.Args[1])
	if err == nil {
		_, err = os.Stdout.Write(source)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "api:", err)
		os.Exit(1)
	}
}
