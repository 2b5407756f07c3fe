package kube

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAWatchFollowsChangesAndListsAgainWhenItHasExpired(t *testing.T) {
	node := func(name string) string { return fmt.Sprintf(`{"metadata": {"name": %q}}`, name) }
	lists, changes, calls := make(chan string, 2), make(chan string), make(chan string, 4)
	lists <- `{"metadata": {"resourceVersion": "7"}, "items": [` + node("a") + `]}`
	lists <- `{"metadata": {"resourceVersion": "9"}, "items": [` + node("c") + `]}`
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls <- r.Header.Get("Authorization") + " " + r.URL.RawQuery
		if !r.URL.Query().Has("watch") {
			_, _ = fmt.Fprint(w, <-lists)
			return
		}
		for http.NewResponseController(w).Flush() == nil {
			select {
			case change := <-changes:
				_, _ = fmt.Fprintln(w, change)
			case <-r.Context().Done():
				return
			}
		}
	}))
	t.Cleanup(server.Close)
	client := &Client{server: server.URL, tokenFile: filepath.Join(t.TempDir(), "token"), http: server.Client()}
	require.NoError(t, os.WriteFile(client.tokenFile, []byte("old\n"), 0o600))

	copies := client.WatchNodes(t.Context(), "")
	expect := func(names ...string) {
		t.Helper()
		select {
		case nodes := <-copies:
			require.Equal(t, names, slices.Sorted(maps.Keys(nodes)))
		case <-time.After(time.Minute):
			t.Fatal("the watch sends nothing")
		}
	}
	expect("a")
	changes <- `{"type": "ADDED", "object": ` + node("b") + `}`
	expect("a", "b")
	changes <- `{"type": "DELETED", "object": ` + node("a") + `}`
	expect("b")
	require.NoError(t, os.WriteFile(client.tokenFile, []byte("new\n"), 0o600))
	changes <- `{"type": "ERROR", "object": {"code": 410}}`
	expect("c")
	require.Equal(t, []string{"Bearer old ", "Bearer old resourceVersion=7&watch=true", "Bearer new ", "Bearer new resourceVersion=9&watch=true"},
		[]string{<-calls, <-calls, <-calls, <-calls})
}
