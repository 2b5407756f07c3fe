// Package events sends task events to containerd in order, even if containerd restarts.
package events

import (
	"context"
	"net"
	"strings"
	"sync"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	sendTimeout = 5 * time.Second
	firstRetry  = 10 * time.Millisecond
	lastRetry   = time.Second
)

// Publisher is a queue with one sending goroutine, which retries the oldest event until containerd
// accepts it. The queue needs no limit, because nobody starts processes while containerd is down,
// so there are few events.
type Publisher struct {
	address   string
	namespace string

	mu    sync.Mutex // guards queue
	queue []*types.Envelope

	wake    chan struct{} // holds a token when queue may have grown
	closing chan struct{}
	abandon context.CancelFunc
	done    chan struct{}

	client *ttrpc.Client // used only by the sending goroutine; nil while disconnected
}

// NewPublisher starts a publisher for containerd's ttrpc socket.
func NewPublisher(address, namespace string) *Publisher {
	ctx, abandon := context.WithCancel(context.Background())
	p := &Publisher{
		address:   strings.TrimPrefix(address, "unix://"),
		namespace: namespace,
		wake:      make(chan struct{}, 1),
		closing:   make(chan struct{}),
		abandon:   abandon,
		done:      make(chan struct{}),
	}
	go p.run(ctx)
	return p
}

// Publish queues an event. It never blocks, and is harmless after Close.
func (p *Publisher) Publish(topic string, event proto.Message) {
	payload, err := typeurl.MarshalAnyToProto(event)
	if err != nil {
		log.L.WithError(err).Errorf("dropping a %s event", topic)
		return
	}
	p.mu.Lock()
	p.queue = append(p.queue, &types.Envelope{Timestamp: timestamppb.Now(), Namespace: p.namespace, Topic: topic, Event: payload})
	p.mu.Unlock()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Close sends the queued events. It drops those that are left when ctx is done.
func (p *Publisher) Close(ctx context.Context) {
	close(p.closing)
	defer context.AfterFunc(ctx, p.abandon)()
	<-p.done
}

func (p *Publisher) run(ctx context.Context) {
	defer close(p.done)
	defer p.disconnect()
	for open := true; open; {
		select {
		case <-p.wake:
		case <-p.closing:
			open = false
		}
		p.mu.Lock()
		batch := p.queue
		p.queue = nil
		p.mu.Unlock()
		for _, envelope := range batch {
			p.deliver(ctx, envelope)
		}
	}
}

// deliver may send an event twice, if containerd dies before it answers.
func (p *Publisher) deliver(ctx context.Context, envelope *types.Envelope) {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		err := p.send(ctx, envelope)
		if err == nil {
			return
		}
		if status.Code(err) == codes.InvalidArgument || ctx.Err() != nil {
			log.L.WithError(err).Errorf("dropping a %s event", envelope.GetTopic())
			return
		}
		p.disconnect()
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
}

func (p *Publisher) send(ctx context.Context, envelope *types.Envelope) error {
	ctx, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	if p.client == nil {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", p.address)
		if err != nil {
			return err
		}
		p.client = ttrpc.NewClient(conn)
	}
	_, err := eventsapi.NewTTRPCEventsClient(p.client).Forward(ctx, &eventsapi.ForwardRequest{Envelope: envelope})
	return err
}

func (p *Publisher) disconnect() {
	if p.client != nil {
		_ = p.client.Close()
		p.client = nil
	}
}
