// Package integration tests the built programs from outside, on a real
// containerd and a real runc. Each test gets a sandbox of its own, in which only
// the GPUs are simulated. Run the tests with `make test-integration`.
package integration
