// Package options decodes runtime options, which reach a shim in four shapes
// depending on the client and on containerd's version.
package options

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// Options are those of containerd's runc shim, under the same names.
type Options struct {
	BinaryName   string
	Root         string
	ShimCgroup   string
	NoPivotRoot  bool
	NoNewKeyring bool
	IoUID        uint32 `toml:"IoUid"`
	IoGID        uint32 `toml:"IoGid"`
	CriuWorkPath string
	// RestoreFrom is a checkpoint that containerd 1.x leaves to the shim. Later
	// versions put it in the request.
	RestoreFrom string `toml:"-"`
	// SystemdCgroup is nil unless it was stated.
	SystemdCgroup *bool
}

const validKeys = "BinaryName, Root, SystemdCgroup, ShimCgroup, NoPivotRoot, NoNewKeyring, IoUid, IoGid, CriuImagePath or CriuWorkPath"

// Decode returns the zero Options if there are none.
func Decode(packed *anypb.Any) (Options, error) {
	switch kind := path.Base(packed.GetTypeUrl()); {
	case len(packed.GetValue()) == 0:
		return Options{}, nil
	case kind == "containerd.runc.v1.Options":
		return decodeRunc(packed.GetValue())
	case kind == "runtimeoptions.v1.Options":
		return decodeGeneric(packed.GetValue())
	case kind == "containerd.linux.runc.CreateOptions":
		return decodeLegacy(packed.GetValue())
	default:
		return Options{}, fmt.Errorf("runtime options of type %q are not understood: pass runc options, a TOML table or none", packed.GetTypeUrl())
	}
}

func decodeRunc(value []byte) (Options, error) {
	var message runcoptions.Options
	if err := proto.Unmarshal(value, &message); err != nil {
		return Options{}, fmt.Errorf("decode runc options: %w", err)
	}
	options := Options{
		BinaryName:   message.GetBinaryName(),
		Root:         message.GetRoot(),
		ShimCgroup:   message.GetShimCgroup(),
		NoPivotRoot:  message.GetNoPivotRoot(),
		NoNewKeyring: message.GetNoNewKeyring(),
		IoUID:        message.GetIoUid(),
		IoGID:        message.GetIoGid(),
		CriuWorkPath: message.GetCriuWorkPath(),
	}
	// On the wire, false looks like unset.
	if message.GetSystemdCgroup() {
		options.SystemdCgroup = new(true)
	}
	return options, nil
}

// table is a handler's options table.
type table struct {
	Options
	// These are containerd's own, or are in its default table and mean nothing
	// to any shim.
	ConfigPath, TypeURL, CriuPath, CriuImagePath string
}

func decodeGeneric(value []byte) (Options, error) {
	var message runtimeoptions.Options
	if err := proto.Unmarshal(value, &message); err != nil {
		return Options{}, fmt.Errorf("decode runtime options: %w", err)
	}
	source, text := "the runtime's options table in containerd's config", message.GetConfigBody()
	if message.GetConfigPath() != "" {
		var err error
		if text, err = os.ReadFile(message.GetConfigPath()); err != nil {
			return Options{}, fmt.Errorf("cannot read the runtime options (%w): correct the runtime's ConfigPath", err)
		}
		source = message.GetConfigPath()
	}

	var decoded table
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&decoded)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		return Options{}, fmt.Errorf("unknown option %q in %s: use %s", strings.Join(unknown.Errors[0].Key(), "."), source, validKeys)
	}
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		lines := strings.Split(string(text), "\n")
		return Options{}, fmt.Errorf("bad option %q in %s (%w): correct that line", strings.TrimSpace(lines[min(line, len(lines))-1]), source, err)
	}
	if err != nil {
		return Options{}, fmt.Errorf("%s: %w", source, err)
	}
	return decoded.Options, nil
}

// decodeLegacy reads what containerd 1.x clients send to any runtime but their
// own. The message has no Go type in the 2.x API.
func decodeLegacy(value []byte) (Options, error) {
	var options Options
	for len(value) > 0 {
		field, wireType, size := protowire.ConsumeField(value)
		if size < 0 {
			return Options{}, fmt.Errorf("decode containerd 1.x runc options: %w", protowire.ParseError(size))
		}
		_, _, tagSize := protowire.ConsumeTag(value)
		var number uint64
		var text string
		if wireType == protowire.BytesType {
			text, _ = protowire.ConsumeString(value[tagSize:])
		} else {
			number, _ = protowire.ConsumeVarint(value[tagSize:])
		}
		switch field {
		case 1:
			options.NoPivotRoot = number != 0
		case 8:
			options.NoNewKeyring = number != 0
		case 9:
			options.ShimCgroup = text
		case 10:
			options.IoUID = uint32(number)
		case 11:
			options.IoGID = uint32(number)
		case 12:
			options.CriuWorkPath = text
		case 13:
			options.RestoreFrom = text
		}
		value = value[size:]
	}
	return options, nil
}
