package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/go-runc"
	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"nvshim/internal/problem"
	"nvshim/shim/internal/options"
)

const featuresType = "types.containerd.io/opencontainers/runtime-spec/1/features/Features"

// info is the -info command. From runc's features, containerd and kubelet learn
// that user namespaces and id-mapped mounts work.
func (r Runtime) info(stdin io.Reader, stdout io.Writer) error {
	input, err := io.ReadAll(stdin)
	if err != nil {
		return err
	}
	info := &types.RuntimeInfo{Name: r.Name, Version: &types.RuntimeVersion{Version: r.Version, Revision: r.Revision}}
	if len(input) > 0 {
		info.Options = &anypb.Any{}
		if err := proto.Unmarshal(input, info.Options); err != nil {
			return fmt.Errorf("decode the runtime options on stdin: %w", err)
		}
	}
	decoded, err := options.Decode(info.GetOptions())
	if err != nil {
		return err
	}
	if r.ChooseBinary != nil && decoded.BinaryName != "" {
		decoded.BinaryName, err = r.ChooseBinary(context.Background(), decoded.BinaryName)
		if err != nil {
			return err
		}
	}
	binary, err := exec.LookPath(cmp.Or(decoded.BinaryName, runc.DefaultCommand))
	if err != nil {
		return problem.Of(err).Remedyf("install runc on containerd's PATH, or name it in the BinaryName option")
	}

	// Pass the output on unparsed, so that features newer than our copy of the runtime spec are
	// not lost. A failure is only a warning, because some OCI runtimes lack the command.
	features, err := exec.Command(binary, "features").Output()
	if err == nil && json.Valid(features) {
		info.Features = &anypb.Any{TypeUrl: featuresType, Value: features}
	} else {
		log.L.WithError(err).Warnf("%s lists no features", binary)
	}
	return reply(stdout, info)
}
