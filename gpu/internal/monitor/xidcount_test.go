package monitor

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEachXidIsCountedOnce(t *testing.T) {
	for _, c := range []struct {
		// In steps, "old" and "new" are reports by those watchers, "start" starts the new one, and
		// "wait" lets more than the overlap pass.
		claim, steps string
		total        uint64
	}{
		{"a burst from one watcher counts in full", "old old old", 3},
		{"a report from both watchers counts once", "start old new", 1},
		{"either watcher may be first", "start new old old new", 2},
		{"a watcher may fall behind", "start old old old new new new", 3},
		{"a new watcher continues the count", "old old start old new new", 4},
		{"an Xid that a starting watcher missed hides no later one", "start old wait new", 2},
		{"a duplicate after a pause counts once", "old start wait new old", 2},
	} {
		t.Run(c.claim, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := open(t, XidPolicy{})
				watchers := map[string]func(string, uint64){"old": m.xids.newSource()}
				for step := range strings.FieldsSeq(c.steps) {
					switch step {
					case "start":
						watchers["new"] = m.xids.newSource()
					case "wait":
						time.Sleep(overlap + time.Second)
					default:
						watchers[step]("GPU-a", 31)
					}
				}
				require.Equal(t, []XidCount{{UUID: "GPU-a", Xid: 31, Total: c.total, Last: time.Now()}}, m.Xids())
			})
		})
	}
}
