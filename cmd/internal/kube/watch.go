package kube

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"

	"github.com/containerd/log"
)

const firstRewatch, lastRewatch = time.Second, 30 * time.Second

type object interface {
	Node | ConfigMap
	name() string
}

func (m Metadata) name() string { return m.Name }

type list[O object] struct {
	Metadata `json:"metadata"`
	Items    []O `json:"items"`
}

// WatchNodes sends the nodes by name, at first and after each change, until ctx ends. If name is
// not empty, it watches only that node.
func (c *Client) WatchNodes(ctx context.Context, name string) <-chan map[string]Node {
	return watch(ctx, c, nodesPath, name, call[list[Node]])
}

// WatchConfigMap is WatchNodes for one ConfigMap. The map is empty while that does not exist.
func (c *Client) WatchConfigMap(ctx context.Context, namespace, name string) <-chan map[string]ConfigMap {
	return watch(ctx, c, configMapsPath(namespace), name, call[list[ConfigMap]])
}

// watcher keeps a copy of the objects at one path.
type watcher[O object] struct {
	client  *Client
	path    string
	query   url.Values
	list    func(context.Context, *Client, request) (list[O], error)
	objects map[string]O
	// latest holds the newest copy until it is received. A receiver that falls behind skips the others.
	latest chan map[string]O
}

func watch[O object](ctx context.Context, c *Client, path, name string, list func(context.Context, *Client, request) (list[O], error)) <-chan map[string]O {
	w := &watcher[O]{client: c, path: path, query: url.Values{}, list: list, latest: make(chan map[string]O, 1)}
	if name != "" {
		w.query.Set("fieldSelector", "metadata.name="+name)
	}
	go w.run(ctx)
	return w.latest
}

func (w *watcher[O]) run(ctx context.Context) {
	for delay := firstRewatch; ; delay = min(2*delay, lastRewatch) {
		begun := time.Now()
		err := w.listAndWatch(ctx)
		if ctx.Err() != nil {
			return
		}
		// The API server ends each watch after half an hour or more, and that is no failure.
		if !errors.Is(err, io.EOF) {
			log.L.WithError(err).Warnf("cannot watch %s, and will try again", w.path)
		}
		if time.Since(begun) > lastRewatch {
			delay = firstRewatch
		}
		select {
		case <-ctx.Done():
			return
		// The random part keeps a cluster's nodes from all coming back at once.
		case <-time.After(delay + rand.N(delay)):
		}
	}
}

func (w *watcher[O]) listAndWatch(ctx context.Context) error {
	present, err := w.list(ctx, w.client, request{method: http.MethodGet, path: w.path + "?" + w.query.Encode()})
	if err != nil {
		return err
	}
	w.objects = map[string]O{}
	for _, item := range present.Items {
		w.objects[item.name()] = item
	}
	w.send()

	query := maps.Clone(w.query)
	query.Set("watch", "true")
	query.Set("resourceVersion", present.ResourceVersion)
	stream, err := w.client.open(ctx, request{method: http.MethodGet, path: w.path + "?" + query.Encode()})
	if err != nil {
		return err
	}
	defer stream.Close()
	for decoder := json.NewDecoder(stream); ; {
		var change struct {
			Type   string
			Object json.RawMessage
		}
		if err := decoder.Decode(&change); err != nil {
			return err
		}
		if change.Type == "ERROR" {
			var refusal StatusError
			_ = json.Unmarshal(change.Object, &refusal)
			return refusal
		}
		var changed O
		if err := json.Unmarshal(change.Object, &changed); err != nil {
			return err
		}
		w.objects[changed.name()] = changed
		if change.Type == "DELETED" {
			delete(w.objects, changed.name())
		}
		w.send()
	}
}

func (w *watcher[O]) send() {
	select {
	case <-w.latest:
	default:
	}
	w.latest <- maps.Clone(w.objects)
}
