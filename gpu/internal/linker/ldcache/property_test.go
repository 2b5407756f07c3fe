package ldcache

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func randomEntries(random *rand.Rand, folder string) []Entry {
	entries := make([]Entry, random.IntN(40))
	for i := range entries {
		name := fmt.Sprintf("lib%c%d.so.%d", 'a'+random.IntN(3), random.IntN(12), random.IntN(3))
		entries[i] = Entry{Name: name, Path: fmt.Sprint(folder, i, "/", name), Flags: random.Uint32N(4) << 8, HWCap: random.Uint64N(2)}
	}
	return entries
}

func TestAMergeKeepsEveryForeignEntryInOrderAndPutsOursFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	descending := func(a, b Entry) int { return CompareNames(b.Name, a.Name) }
	for range 500 {
		foreign, ours := randomEntries(random, "/image"), randomEntries(random, "/ours")
		slices.SortStableFunc(foreign, descending)
		cache := Cache{Entries: slices.Clone(foreign)}
		cache.Prefer(ours)
		merged := parse(t, cache.Marshal()).Entries

		require.True(t, slices.IsSortedFunc(merged, descending))
		for _, entry := range ours {
			first := merged[slices.IndexFunc(merged, func(e Entry) bool { return e.Name == entry.Name })]
			require.Contains(t, ours, first)
		}
		require.Len(t, merged, len(foreign)+len(ours))
		require.Equal(t, foreign, slices.DeleteFunc(merged, func(e Entry) bool { return slices.Contains(ours, e) }))
	}
}

func FuzzParse(f *testing.F) {
	f.Add((&Cache{Entries: []Entry{Native("liba.so.1", "/lib/liba.so.1")}, HWCaps: []string{"x86-64-v2"}, Generator: "test"}).Marshal())
	f.Add([]byte(oldMagic + "\x00\x01\x00\x00\x00\x03\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00a\x00/a\x00"))
	if machines, err := os.ReadFile("/etc/ld.so.cache"); err == nil {
		f.Add(machines)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		cache, err := Parse(file)
		if err == nil {
			require.Equal(t, cache, parse(t, cache.Marshal()))
		}
	})
}
