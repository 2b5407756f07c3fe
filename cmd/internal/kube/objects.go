package kube

import (
	"context"
	"encoding/json"
	"net/http"
	"time"
)

// Metadata is the part of an object's metadata that this package uses.
type Metadata struct {
	Name            string            `json:"name,omitempty"`
	Namespace       string            `json:"namespace,omitempty"`
	UID             string            `json:"uid,omitempty"`
	ResourceVersion string            `json:"resourceVersion,omitempty"`
	Labels          map[string]string `json:"labels,omitempty"`
	Annotations     map[string]string `json:"annotations,omitempty"`
	OwnerReferences []Reference       `json:"ownerReferences,omitempty"`
}

// Reference names another object.
type Reference struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
	FieldPath  string `json:"fieldPath,omitempty"`
}

// Node is the part of a Node that this package uses.
type Node struct {
	Metadata `json:"metadata"`
	Status   struct {
		Capacity   map[string]string `json:"capacity"`
		Conditions []Condition       `json:"conditions"`
	} `json:"status"`
}

// The values of Condition.Status.
const (
	True    = "True"
	False   = "False"
	Unknown = "Unknown"
)

// Condition is one of a Node's conditions.
type Condition struct {
	Type               string    `json:"type"`
	Status             string    `json:"status"`
	Reason             string    `json:"reason"`
	Message            string    `json:"message"`
	LastHeartbeatTime  time.Time `json:"lastHeartbeatTime,omitzero"`
	LastTransitionTime time.Time `json:"lastTransitionTime,omitzero"`
}

// Condition returns the zero value if the node has none of that type.
func (n Node) Condition(conditionType string) Condition {
	for _, condition := range n.Status.Conditions {
		if condition.Type == conditionType {
			return condition
		}
	}
	return Condition{}
}

// MetadataPatch changes labels and annotations. A nil value removes its key.
type MetadataPatch struct {
	Labels      map[string]*string `json:"labels,omitempty"`
	Annotations map[string]*string `json:"annotations,omitempty"`
}

const (
	nodesPath  = "/api/v1/nodes"
	mergePatch = "application/merge-patch+json"
)

// PatchNode returns the node as it is afterwards.
func (c *Client) PatchNode(ctx context.Context, name string, patch MetadataPatch) (Node, error) {
	body, err := json.Marshal(map[string]MetadataPatch{"metadata": patch})
	if err != nil {
		return Node{}, err
	}
	return call[Node](ctx, c, request{http.MethodPatch, nodesPath + "/" + name, mergePatch, body})
}

// SetCondition replaces the node's condition of the same type, and leaves its others alone. An empty
// Status removes the condition. It returns the node as it is afterwards.
func (c *Client) SetCondition(ctx context.Context, name string, condition Condition) (Node, error) {
	type entry struct {
		Condition
		Directive string `json:"$patch,omitempty"`
	}
	change := entry{Condition: condition}
	if condition.Status == "" {
		change.Directive = "delete"
	}
	body, err := json.Marshal(map[string]map[string][]entry{"status": {"conditions": {change}}})
	if err != nil {
		return Node{}, err
	}
	return call[Node](ctx, c, request{http.MethodPatch, nodesPath + "/" + name + "/status", "application/strategic-merge-patch+json", body})
}

// RemoveResource takes an extended resource out of the node's status. It returns the node as it is afterwards.
func (c *Client) RemoveResource(ctx context.Context, name, resource string) (Node, error) {
	removed := map[string]*string{resource: nil}
	body, err := json.Marshal(map[string]map[string]map[string]*string{"status": {"capacity": removed, "allocatable": removed}})
	if err != nil {
		return Node{}, err
	}
	return call[Node](ctx, c, request{http.MethodPatch, nodesPath + "/" + name + "/status", mergePatch, body})
}

// ConfigMap is the part of a ConfigMap that this package uses.
type ConfigMap struct {
	Metadata `json:"metadata"`
	Data     map[string]string `json:"data"`
}

func configMapsPath(namespace string) string {
	return "/api/v1/namespaces/" + namespace + "/configmaps"
}

// PatchConfigMap sets the given data and owners in a ConfigMap that exists.
func (c *Client) PatchConfigMap(ctx context.Context, configMap ConfigMap) error {
	body, err := json.Marshal(configMap)
	if err == nil {
		_, err = call[struct{}](ctx, c, request{http.MethodPatch, configMapsPath(configMap.Namespace) + "/" + configMap.Name, mergePatch, body})
	}
	return err
}

// DeleteConfigMap deletes a ConfigMap.
func (c *Client) DeleteConfigMap(ctx context.Context, namespace, name string) error {
	_, err := call[struct{}](ctx, c, request{method: http.MethodDelete, path: configMapsPath(namespace) + "/" + name})
	return err
}

type daemonSet struct {
	Metadata `json:"metadata"`
}

// DaemonSet returns the reference by which an object can name the DaemonSet as its owner.
func (c *Client) DaemonSet(ctx context.Context, namespace, name string) (Reference, error) {
	found, err := call[daemonSet](ctx, c, request{method: http.MethodGet, path: "/apis/apps/v1/namespaces/" + namespace + "/daemonsets/" + name})
	return Reference{APIVersion: "apps/v1", Kind: "DaemonSet", Name: name, UID: found.UID}, err
}

// The values of Event.Type.
const (
	Normal  = "Normal"
	Warning = "Warning"
)

// Event is an event of the core API, which `kubectl describe` shows with its object.
type Event struct {
	Metadata       `json:"metadata"`
	InvolvedObject Reference   `json:"involvedObject"`
	Type           string      `json:"type"`
	Reason         string      `json:"reason"`
	Message        string      `json:"message"`
	Source         EventSource `json:"source"`
	FirstTimestamp time.Time   `json:"firstTimestamp"`
	LastTimestamp  time.Time   `json:"lastTimestamp"`
	Count          int         `json:"count"`
}

// EventSource says who reports an event.
type EventSource struct {
	Component string `json:"component"`
	Host      string `json:"host"`
}

// CreateEvent succeeds if an event of that name exists already.
func (c *Client) CreateEvent(ctx context.Context, event Event) error {
	body, err := json.Marshal(event)
	if err == nil {
		_, err = call[struct{}](ctx, c, request{method: http.MethodPost, path: "/api/v1/namespaces/" + event.Namespace + "/events", body: body})
	}
	if Code(err) == http.StatusConflict {
		return nil
	}
	return err
}
