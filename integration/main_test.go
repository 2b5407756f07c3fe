//go:build integration

package integration

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"nvshim/integration/internal/node"
	"nvshim/integration/internal/sandbox"
	"nvshim/integration/internal/shell"
)

var (
	programs node.Programs
	// testLimit ends a hung test in good order, which go test's own timeout would not.
	testLimit = flag.Duration("limit", 2*time.Minute, "time limit of each test")
	follow    = flag.Bool("follow", false, "print each test's output while it runs")
	// interrupted ends when the run gets SIGINT or SIGTERM.
	interrupted = context.Background()
	// compiled is the machine's folder behind each sandbox's shell.CacheDir.
	compiled string
)

func TestMain(m *testing.M) {
	sandbox.Init()
	programs.RegisterFlags()
	// A program built with the race detector otherwise sleeps for a second as it exits.
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0")
	if sandbox.Inside() {
		shell.CacheDir = sandbox.CacheDir
		m.Run()
		return
	}
	// An interrupted run ends its sandboxes in good order, so that their cgroups are removed.
	interrupted, _ = signal.NotifyContext(interrupted, os.Interrupt, syscall.SIGTERM)
	var err error
	compiled, err = os.MkdirTemp("", "compiled")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(compiled)
	m.Run()
}

// inSandbox runs the calling test again in a new sandbox, where it calls body.
// The test should do nothing else.
func inSandbox(t *testing.T, config sandbox.Config, body func()) {
	t.Helper()
	if sandbox.Inside() {
		body()
		return
	}
	t.Parallel()
	folders, err := programs.Folders()
	require.NoError(t, err)
	checkout, err := filepath.Abs("..")
	require.NoError(t, err)
	config.Cache = compiled
	config.Shared = slices.Concat([]string{checkout}, folders, config.Shared)

	var pattern []string
	for element := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(element)+"$")
	}
	args := []string{"-test.v", "-test.run=" + strings.Join(pattern, "/"), "-test.timeout=" + testLimit.String()}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			args = append(args, fmt.Sprintf("-%s=%s", f.Name, f.Value))
		}
	})
	ctx, cancel := context.WithTimeout(interrupted, *testLimit+10*time.Second)
	defer cancel()
	var output bytes.Buffer
	var sink io.Writer = &output
	if *follow {
		sink = io.MultiWriter(&output, os.Stdout)
	}
	err = sandbox.Run(ctx, config, args, sink)

	// The inner run's own PASS and FAIL lines would be counted twice.
	report := regexp.MustCompile(`(?m)^ *(=== |--- |PASS$|FAIL$).*\n`).ReplaceAllString(output.String(), "")
	switch {
	case err == nil && strings.Contains(output.String(), "--- SKIP: "+t.Name()+" "):
		t.Skip(report)
	case err != nil || !strings.Contains(output.String(), "--- PASS: "+t.Name()+" "):
		t.Fatalf("in the sandbox: %v\n%s", err, report)
	case report != "":
		t.Log("\n" + report)
	}
}
