package deviceplugin

import (
	"maps"
	"sync"

	"nvshim/gpu/internal/inventory"
)

// board is where the plugin's loop posts what the servers read.
type board struct {
	// mu guards all of it.
	mu       sync.Mutex
	offer    *offer
	replaced chan struct{}             // closed when offer is
	loads    map[string]inventory.Load // by UUID
	// obstacle says why the plugin is not serving, or is nil.
	obstacle error
}

func newBoard(obstacle error) *board {
	return &board{offer: &offer{}, replaced: make(chan struct{}), loads: map[string]inventory.Load{}, obstacle: obstacle}
}

// current also returns a channel that is closed when there is a newer offer.
func (b *board) current() (*offer, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.offer, b.replaced
}

func (b *board) post(o *offer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	close(b.replaced)
	b.offer, b.replaced = o, make(chan struct{})
}

func (b *board) setLoad(uuid string, load inventory.Load) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.loads[uuid] = load
}

// clearLoads makes the figures unknown, where they would otherwise go stale.
func (b *board) clearLoads() {
	b.mu.Lock()
	defer b.mu.Unlock()
	clear(b.loads)
}

func (b *board) currentLoads() map[string]inventory.Load {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.loads)
}

func (b *board) setObstacle(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.obstacle = err
}

func (b *board) currentObstacle() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.obstacle
}
