// Package version holds the release that the programs were built from.
package version

// The Makefile sets these at link time.
var (
	Version  = "unknown"
	Revision = "unknown"
)
