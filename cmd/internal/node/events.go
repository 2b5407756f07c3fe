package node

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/containerd/log"

	"nvshim/cmd/internal/kube"
	"nvshim/cmd/internal/node/hostns"
	"nvshim/cmd/internal/text"
	"nvshim/internal/denial"
)

const (
	// maxEvents bounds the events that wait for the API server. The oldest are dropped.
	maxEvents = 100
	// denialsPerTick bounds the load that a burst of pods puts on the API server.
	denialsPerTick = 5
)

// notice is an event before it has an object.
type notice struct {
	isWarning       bool
	reason, message string
}

// eventQueue holds the events that have not been sent yet.
type eventQueue struct {
	node    string
	waiting []kube.Event
	// lastNotice is the last one about the node. A copy of the Node that is out of date can make the
	// installer repeat a change, and that is no second event.
	lastNotice notice
}

func (q *eventQueue) isEmpty() bool {
	return len(q.waiting) == 0
}

func (q *eventQueue) addForNode(n notice) {
	if n == q.lastNotice {
		return
	}
	q.lastNotice = n
	// kubelet gives its node's name as the UID, and `kubectl describe node` looks for that.
	node := kube.Reference{APIVersion: "v1", Kind: "Node", Name: q.node, UID: q.node}
	q.add(kube.Metadata{Namespace: "default", Name: fmt.Sprintf("nvshim.%x", time.Now().UnixNano())}, node, n)
}

func (q *eventQueue) addDenial(d denial.Denial) {
	// The namespace becomes a part of the request's path.
	if !regexp.MustCompile(`^[a-z0-9-]+$`).MatchString(d.Namespace) {
		return
	}
	pod := kube.Reference{APIVersion: "v1", Kind: "Pod", Namespace: d.Namespace, Name: d.Pod, UID: d.PodUID, FieldPath: "spec.containers{" + d.Container + "}"}
	message := "container " + d.Container + ": " + strings.Join(d.Messages, "; ")
	reason := cmp.Or(string(d.Reason), "GPUDenied")
	// With this name, a container that keeps restarting has one event and not one for each start.
	digest := sha256.Sum256([]byte(d.PodUID + message))
	q.add(kube.Metadata{Namespace: d.Namespace, Name: fmt.Sprintf("nvshim.%x", digest[:16])}, pod, notice{isWarning: true, reason: reason, message: message})
}

func (q *eventQueue) add(metadata kube.Metadata, object kube.Reference, n notice) {
	event := kube.Event{
		Metadata: metadata, InvolvedObject: object, Type: kube.Normal, Reason: n.reason, Message: shorten(n.message),
		Source: kube.EventSource{Component: installerName, Host: q.node}, FirstTimestamp: time.Now(), LastTimestamp: time.Now(), Count: 1,
	}
	level := log.InfoLevel
	if n.isWarning {
		event.Type, level = kube.Warning, log.WarnLevel
	}
	log.L.Logf(level, "%s %s: %s: %s", object.Kind, text.Printable(object.Name), n.reason, event.Message)
	q.waiting = append(q.waiting[max(0, len(q.waiting)+1-maxEvents):], event)
}

// send keeps the events that may succeed later.
func (q *eventQueue) send(ctx context.Context, api *kube.Client) error {
	for len(q.waiting) > 0 {
		err := api.CreateEvent(ctx, q.waiting[0])
		// A namespace that is being deleted, for example, takes no events.
		code := kube.Code(err)
		isFinal := code >= http.StatusBadRequest && code < http.StatusInternalServerError && code != http.StatusTooManyRequests
		if err != nil && !isFinal {
			return err
		}
		if err != nil {
			log.L.Warnf("dropping an event: %s", text.Printable(err.Error()))
		}
		q.waiting = q.waiting[1:]
	}
	return nil
}

func takeDenials() (denials []denial.Denial) {
	err := hostns.Do(func() (err error) {
		denials, err = denial.Host.Take(denialsPerTick)
		return err
	})
	if err != nil {
		log.L.WithError(err).Debug("cannot collect the denials")
	}
	return denials
}
