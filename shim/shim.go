// Package shim is a containerd shim v2 runtime on top of runc. The program that uses it can edit
// each container's bundle before runc reads it. The package knows nothing about the purpose of
// those edits.
//
// The program runs in four ways. The start command runs the daemon, and containerd runs the rest:
//
//	start    binds the task socket, forks the daemon, prints the address, exits
//	(none)   the daemon: serves one pod's containers and is their parent
//	delete   cleans up after a container, whether or not the daemon did
//	-info    describes the runtime
//
// containerd's own pkg/shim is not used, because it speaks only the protocol of containerd 2.3 and
// later.
package shim

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	goruntime "runtime"

	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"

	"nvshim/shim/internal/task"
)

// LogFifo is the file in each bundle that containerd copies into its own log.
const LogFifo = "log"

// Edited tells the shim how a bundle's edits affect later calls for that container.
type Edited = task.Edited

// Runtime describes the runtime that the program implements.
type Runtime struct {
	// Name is the runtime's name in containerd, such as io.containerd.example.v2.
	Name              string
	Version, Revision string
	// EditBundle is called with the bundle's absolute path at each Create, before anything
	// else is done. Its error is shown to the user, with the code InvalidArgument if
	// errdefs.IsInvalidArgument accepts it. EditBundle cannot learn the exit status of a
	// child process, because the daemon reaps all children.
	EditBundle func(ctx context.Context, dir string) (Edited, error)
	// ChooseBinary may be nil. It is called with a container's BinaryName option, unless that is
	// empty, and returns the OCI runtime to use.
	ChooseBinary func(ctx context.Context, name string) (string, error)
}

// invocation holds the runtime's name and the flags that containerd passed.
type invocation struct {
	runtime                        string
	namespace, id, address, bundle string
	debug                          bool
}

// Run does what the command line asks for. It owns the process: its standard
// streams, its signals and its children.
func (r Runtime) Run(args []string) error {
	call := invocation{runtime: r.Name}
	var info, version bool
	flags := flag.NewFlagSet(r.Name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&call.namespace, "namespace", "", "")
	flags.StringVar(&call.id, "id", "", "")
	flags.StringVar(&call.address, "address", "", "")
	flags.StringVar(&call.bundle, "bundle", "", "")
	flags.String("publish-binary", "", "")
	flags.BoolVar(&call.debug, "debug", false, "")
	flags.BoolVar(&info, "info", false, "")
	flags.BoolVar(&version, "version", false, "")
	flags.BoolVar(&version, "v", false, "")
	err := flags.Parse(args)

	usage := fmt.Sprintf("this program is run by containerd: select it with `ctr run --runtime %s` or in containerd's config (-version prints its version)", r.Name)
	switch {
	case errors.Is(err, flag.ErrHelp):
		_, err := fmt.Println(usage)
		return err
	case err != nil:
		return fmt.Errorf("%w; %s", err, usage)
	case version:
		_, err := fmt.Printf("%s %s (revision %s, %s)\n", r.Name, r.Version, r.Revision, goruntime.Version())
		return err
	case info:
		return r.info(os.Stdin, os.Stdout)
	case call.namespace == "" || call.id == "":
		return errors.New(usage)
	}

	if call.bundle == "" {
		call.bundle, err = os.Getwd()
		if err != nil {
			return err
		}
	}
	if call.debug {
		log.L.Logger.SetLevel(log.DebugLevel)
	}
	switch verb := flags.Arg(0); verb {
	case "start":
		return start(call, os.Stdin, os.Stdout)
	case "delete":
		return cleanUp(call, os.Stdout)
	case "":
		return r.serve(call)
	default:
		return fmt.Errorf("unknown command %q; %s", verb, usage)
	}
}

func reply(stdout io.Writer, message proto.Message) error {
	encoded, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	_, err = stdout.Write(encoded)
	return err
}
