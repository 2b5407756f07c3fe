package node

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"time"

	"nvshim/cmd/internal/kube"
	"nvshim/cmd/internal/node/setup"
	"nvshim/cmd/internal/text"
	"nvshim/internal/problem"
)

// removalRequest is what the removal job asks of all installers, through the ConfigMap removalName.
// Its action is empty while the job has written nothing there.
type removalRequest struct {
	action setup.Action
	id     string
}

func removalIn(configMap kube.ConfigMap) removalRequest {
	return removalRequest{action: setup.Action(configMap.Data["action"]), id: configMap.Data["id"]}
}

// removalAnswer is an installer's answer to a request for dependents, in answerAnnotation.
type removalAnswer struct {
	ID      string `json:"id"`
	Pods    string `json:"pods,omitempty"`
	Failure string `json:"failure,omitempty"`
}

// answerTimeout is how long an installer may take to list its node's dependents.
const answerTimeout = time.Minute

// remover is the job that Helm runs before it deletes the chart's objects.
type remover struct {
	api       *kube.Client
	namespace string
	// owner is the installer's DaemonSet. The request is deleted together with it.
	owner   kube.Reference
	out     io.Writer
	changes <-chan map[string]kube.Node
	nodes   map[string]kube.Node
}

// RemoveFromCluster has the installers take the runtime off their nodes, and waits for them. First it
// asks them all for the pods that need the runtime. If there are any, it fails and nothing has changed.
func RemoveFromCluster(ctx context.Context, namespace string, timeout time.Duration, out io.Writer) error {
	api, err := kube.InCluster()
	if err != nil {
		return err
	}
	owner, err := api.DaemonSet(ctx, namespace, installerName)
	if err != nil {
		return problem.Causef("cannot find the DaemonSet %s (%w)", installerName, err).
			Remedyf("restore it with helm upgrade, or pass --no-hooks to leave the runtime on the nodes")
	}
	r := &remover{api: api, namespace: namespace, owner: owner, out: out, changes: api.WatchNodes(ctx, "")}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := r.checkUnused(ctx); err != nil {
		if deleteErr := api.DeleteConfigMap(context.WithoutCancel(ctx), namespace, removalName); kube.Code(deleteErr) != http.StatusNotFound {
			return errors.Join(err, deleteErr)
		}
		return err
	}
	if err := r.ask(ctx, removalRequest{action: setup.Remove}); err != nil {
		return err
	}
	unfinished, err := r.await(ctx, func(kube.Node) bool { return false })
	for _, node := range unfinished {
		r.report(node, node.Condition(readyCondition).Message)
	}
	if err != nil {
		return problem.Causef("%d nodes still have the runtime, and the others have not", len(unfinished)).
			Remedyf("run helm uninstall again, or bring the runtime back with helm rollback")
	}
	for _, node := range r.sortedNodes() {
		if node.Condition(readyCondition).Status != "" {
			r.report(node, "keeps the runtime, because the node is down")
		}
	}
	return nil
}

func (r *remover) checkUnused(ctx context.Context) error {
	request := removalRequest{action: setup.ListDependents, id: rand.Text()}
	if err := r.ask(ctx, request); err != nil {
		return err
	}
	answerOf := func(node kube.Node) (answer removalAnswer) {
		_ = json.Unmarshal([]byte(node.Annotations[answerAnnotation]), &answer)
		return answer
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	silent, err := r.await(ctx, func(node kube.Node) bool { return answerOf(node).ID == request.id })
	for _, node := range silent {
		r.report(node, "its installer does not answer")
	}
	refusals := 0
	for _, node := range r.sortedNodes() {
		if answer := answerOf(node); answer.ID == request.id && answer.Pods+answer.Failure != "" {
			r.report(node, cmp.Or(answer.Failure, "in use by "+answer.Pods))
			refusals++
		}
	}
	switch {
	case refusals > 0:
		return problem.Causef("nothing was removed, because pods on those nodes may need the runtime").
			Remedyf("drain the nodes or delete the pods, and run helm uninstall again")
	case err != nil:
		return problem.Causef("nothing was removed, because not all installers have answered").
			Remedyf("get an installer running on each of those nodes, or pass --no-hooks to leave the runtime on all nodes")
	default:
		return nil
	}
}

func (r *remover) ask(ctx context.Context, request removalRequest) error {
	err := r.api.PatchConfigMap(ctx, kube.ConfigMap{
		Metadata: kube.Metadata{Namespace: r.namespace, Name: removalName, OwnerReferences: []kube.Reference{r.owner}},
		Data:     map[string]string{"action": string(request.action), "id": request.id},
	})
	if kube.Code(err) == http.StatusNotFound {
		return problem.Causef("an upgrade or a rollback has called off this removal").Remedyf("to remove the release, run helm uninstall again")
	}
	return err
}

// await waits until each node that has the runtime is done or down. If ctx ends first, it returns the others.
func (r *remover) await(ctx context.Context, isDone func(kube.Node) bool) ([]kube.Node, error) {
	for {
		pending := slices.DeleteFunc(r.sortedNodes(), func(node kube.Node) bool {
			// The control plane sets Unknown when a kubelet has stopped reporting. False may only mean
			// that containerd is restarting.
			return node.Condition(readyCondition).Status == "" || node.Condition("Ready").Status == kube.Unknown || isDone(node)
		})
		if r.nodes != nil && len(pending) == 0 {
			return nil, nil
		}
		select {
		case r.nodes = <-r.changes:
		case <-ctx.Done():
			return pending, ctx.Err()
		}
	}
}

func (r *remover) sortedNodes() []kube.Node {
	return slices.SortedFunc(maps.Values(r.nodes), func(a, b kube.Node) int { return cmp.Compare(a.Name, b.Name) })
}

func (r *remover) report(node kube.Node, message string) {
	_, _ = fmt.Fprintf(r.out, "%s: %s\n", node.Name, text.Printable(message))
}
