// Package options decodes runtime options. They reach a shim in four formats, depending on the
// client and on containerd's version.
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

	"nvshim/internal/problem"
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
	// RestoreFrom is the path of a checkpoint to restore. Only containerd 1.x sends it in the
	// options. Later versions put it in the Create request.
	RestoreFrom string `toml:"-"`
	// SystemdCgroup is nil if the options do not set it.
	SystemdCgroup *bool
}

const validKeys = "BinaryName, Root, SystemdCgroup, ShimCgroup, NoPivotRoot, NoNewKeyring, IoUid, IoGid, CriuImagePath or CriuWorkPath"

// Decode returns the zero Options if there are none.
func Decode(packed *anypb.Any) (Options, error) {
	kind := path.Base(packed.GetTypeUrl())
	switch {
	case len(packed.GetValue()) == 0:
		return Options{}, nil
	case kind == "containerd.runc.v1.Options":
		return decodeRunc(packed.GetValue())
	case kind == "runtimeoptions.v1.Options":
		return decodeGeneric(packed.GetValue())
	case kind == "containerd.linux.runc.CreateOptions":
		return decodeLegacy(packed.GetValue())
	default:
		return Options{}, problem.Causef("runtime options of type %q are not understood", packed.GetTypeUrl()).
			Remedyf("pass runc options, a TOML table or none")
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
	// In protobuf, false cannot be told from unset, so only true counts as set.
	if message.GetSystemdCgroup() {
		options.SystemdCgroup = new(true)
	}
	return options, nil
}

// table is a handler's options table.
type table struct {
	Options
	// These keys are accepted and ignored. They are either for containerd itself, or appear in its
	// default table although no shim uses them.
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
		text, err = os.ReadFile(message.GetConfigPath())
		if err != nil {
			return Options{}, problem.Causef("cannot read the runtime options (%w)", err).Remedyf("correct the runtime's ConfigPath")
		}
		source = message.GetConfigPath()
	}

	var decoded table
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&decoded)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		key := strings.Join(unknown.Errors[0].Key(), ".")
		return Options{}, problem.Causef("unknown option %q in %s", key, source).Remedyf("use %s", validKeys)
	}
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		lines := strings.Split(string(text), "\n")
		option := strings.TrimSpace(lines[min(line, len(lines))-1])
		return Options{}, problem.Causef("bad option %q in %s (%w)", option, source, err).Remedyf("correct that line")
	}
	if err != nil {
		return Options{}, fmt.Errorf("%s: %w", source, err)
	}
	return decoded.Options, nil
}

// decodeLegacy reads the options that containerd 1.x clients send to every runtime except
// containerd's own. The fields are read by number, because the 2.x API has no Go type for this
// message.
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
