package draserver

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/containerd/log"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"
)

const (
	// retryInterval is the time between two attempts to learn the cluster's features.
	retryInterval = 3 * time.Second
	// recheckInterval is the time between two looks at a cluster that lacks a feature.
	recheckInterval = 5 * time.Minute
)

// keepPublishing keeps the node's slices equal to its offer. Until the first probe has ended, it leaves
// those of an earlier run in place.
func (s *server) keepPublishing(ctx context.Context, helper *kubeletplugin.Helper) {
	for ctx.Err() == nil {
		features, err := s.detectFeatures(ctx)
		if err == nil {
			err = s.publishWith(ctx, helper, features)
		}
		if err != nil {
			s.setPublishErr(err)
			select {
			case <-ctx.Done():
			case <-time.After(retryInterval):
			}
		}
	}
}

// publishWith returns when the features have to be looked at again.
func (s *server) publishWith(ctx context.Context, helper *kubeletplugin.Helper, features features) error {
	missing := features.missing(s.config.Sharing)
	var recheck <-chan time.Time
	if len(missing) > 0 {
		recheck = time.After(recheckInterval)
	}
	s.mu.Lock()
	s.missing = missing
	s.mu.Unlock()

	var published *resourceslice.Pool
	for {
		devices, known, changed := s.node.Devices()
		if pool := poolOf(devices, features, deviceattribute.WithFSFromRoot("/sys")); known && (published == nil || !reflect.DeepEqual(pool, *published)) {
			s.setPublishErr(nil)
			// The library keeps and changes what it is given.
			resources := resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{s.config.NodeName: *pool.DeepCopy()}}
			if err := helper.PublishResources(ctx, resources); err != nil {
				return err
			}
			published = &pool
		}
		select {
		case <-changed:
		case <-s.republish:
			return nil
		case <-recheck:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *server) setPublishErr(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.publishErr = err
}

func (s *server) askToRepublish() {
	select {
	case s.republish <- struct{}{}:
	default:
	}
}

// HandleError receives the errors of the library's servers and of its controller for the slices. The
// controller tries again by itself.
func (s *server) HandleError(_ context.Context, err error, message string) {
	dropped, wasDropped := errors.AsType[*resourceslice.DroppedFieldsError](err)
	switch {
	case !errors.Is(err, kubeletplugin.ErrRecoverable):
		s.stop(fmt.Errorf("%s: %w", message, err))
		return
	case wasDropped && len(dropped.DisabledFeatures()) > 0:
		// A feature gate has been turned off since the driver looked.
		s.askToRepublish()
	case apierrors.IsInvalid(err):
		s.setPublishErr(fmt.Errorf("the API server refuses the node's devices: %w", err))
	}
	log.L.WithError(err).Warn(message)
}
