package cluster

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"time"
)

const (
	auditPolicyFile = dir + "/audit.yaml"
	auditLog        = LogDir + "/audit"
)

const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, userGroups: ["system:serviceaccounts:kube-system"]}
- {level: Metadata, userGroups: ["system:serviceaccounts"]}
`

// Request is a call that the API server has answered, or has begun to answer.
type Request struct {
	// User has the form system:serviceaccount:NAMESPACE:NAME.
	User string
	// Verb is one of RBAC's, such as get, watch or patch.
	Verb string
	// Resource includes the subresource, as in nodes/status. It is empty for a path such as /version.
	Resource        string
	Namespace, Name string
	// Code is the response's HTTP status.
	Code int
	// Time is when the API server received the request.
	Time time.Time
}

// Requests returns the requests of all service accounts outside kube-system so far.
func Requests() ([]Request, error) {
	log, err := os.ReadFile(auditLog)
	if err != nil {
		return nil, err
	}
	// The API server may be writing the last line.
	log = log[:bytes.LastIndexByte(log, '\n')+1]
	var requests []Request
	seen := map[string]bool{}
	for line := range bytes.Lines(log) {
		var event struct {
			AuditID, Verb            string
			User                     struct{ Username string }
			ObjectRef                struct{ Resource, Subresource, Namespace, Name string }
			ResponseStatus           struct{ Code int }
			RequestReceivedTimestamp time.Time
		}
		if err := json.Unmarshal(line, &event); err != nil {
			return nil, fmt.Errorf("read %s: %w", auditLog, err)
		}
		// A watch is logged when it starts, and again when it ends.
		if seen[event.AuditID] {
			continue
		}
		seen[event.AuditID] = true
		object := event.ObjectRef
		requests = append(requests, Request{
			User: event.User.Username, Verb: event.Verb,
			Resource: path.Join(object.Resource, object.Subresource), Namespace: object.Namespace, Name: object.Name,
			Code: event.ResponseStatus.Code, Time: event.RequestReceivedTimestamp,
		})
	}
	return requests, nil
}
