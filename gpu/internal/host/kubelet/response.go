package kubelet

import (
	"cmp"

	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/encoding/protowire"

	"nvshim/gpu/internal/request"
)

// parseResponse decodes a ContainerAllocateResponse by hand, because kubelet's Go package would
// bring gRPC into the shim.
func parseResponse(message []byte) (request.Answer, error) {
	const envsField, mountsField, devicesField, annotationsField, cdiDevicesField = 1, 2, 3, 4, 5
	answer := request.Answer{Annotations: map[string]string{}}
	fields, err := delimitedFields(message)
	// Each of these fields repeats a message whose first two fields are strings.
	each := func(field protowire.Number, use func(first, second string)) {
		for _, entry := range fields[field] {
			inner, innerErr := delimitedFields(entry)
			err = cmp.Or(err, innerErr)
			use(lastString(inner[1]), lastString(inner[2]))
		}
	}
	each(envsField, func(key, value string) { answer.Env = append(answer.Env, key+"="+value) })
	each(mountsField, func(containerPath, hostPath string) {
		answer.Mounts = append(answer.Mounts, specs.Mount{Destination: containerPath, Source: hostPath})
	})
	each(devicesField, func(containerPath, _ string) { answer.Nodes = append(answer.Nodes, containerPath) })
	each(annotationsField, func(key, value string) { answer.Annotations[key] = value })
	each(cdiDevicesField, func(name, _ string) { answer.CDIDevices = append(answer.CDIDevices, name) })
	return answer, err
}

// lastString follows protobuf's rule that the last value of a field counts.
func lastString(values [][]byte) string {
	if len(values) == 0 {
		return ""
	}
	return string(values[len(values)-1])
}

// delimitedFields returns a message's strings and inner messages by field number.
func delimitedFields(message []byte) (map[protowire.Number][][]byte, error) {
	fields := map[protowire.Number][][]byte{}
	for len(message) > 0 {
		number, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil, protowire.ParseError(length)
		}
		if kind == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tagLength:])
			fields[number] = append(fields[number], value)
		}
		message = message[length:]
	}
	return fields, nil
}
