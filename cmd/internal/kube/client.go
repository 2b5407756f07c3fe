// Package kube makes the few calls to the API server that the installer needs.
//
// client-go would do the same, but it would take the installer's pod past its memory budget, and
// slow the start of every probe, because all commands share one program.
package kube

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"nvshim/internal/problem"
)

const (
	accountFolder = "/var/run/secrets/kubernetes.io/serviceaccount"
	callTimeout   = 15 * time.Second
)

// Client calls the API server as the pod's service account. It is safe for concurrent use.
type Client struct {
	server, tokenFile string
	http              *http.Client
}

// InCluster returns a client for the cluster that runs this pod.
func InCluster() (*Client, error) {
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	authority, _ := os.ReadFile(accountFolder + "/ca.crt")
	roots := x509.NewCertPool()
	if host == "" || !roots.AppendCertsFromPEM(authority) {
		return nil, problem.Causef("this is not a pod with a service account's token").Remedyf("let the Helm chart nvshim run this command")
	}
	transport := &http.Transport{
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		TLSHandshakeTimeout: callTimeout,
		ForceAttemptHTTP2:   true,
		// Without pings, a watch on a dead connection would look like one with nothing to report.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
	}
	return &Client{server: "https://" + net.JoinHostPort(host, port), tokenFile: accountFolder + "/token", http: &http.Client{Transport: transport}}, nil
}

// StatusError is a refusal by the API server.
type StatusError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (e StatusError) Error() string {
	return fmt.Sprintf("the API server answered %d: %s", e.Code, cmp.Or(e.Message, http.StatusText(e.Code)))
}

// Code returns the HTTP status of a refusal, or 0 for any other error and for nil.
func Code(err error) int {
	refusal, _ := errors.AsType[StatusError](err)
	return refusal.Code
}

// request is one call. contentType describes body, which may be nil.
type request struct {
	method, path, contentType string
	body                      []byte
}

// open returns the body of a successful answer, which the caller must close.
func (c *Client) open(ctx context.Context, r request) (io.ReadCloser, error) {
	// kubelet replaces the token before it expires, so it is read for each call.
	token, err := os.ReadFile(c.tokenFile)
	if err != nil {
		return nil, err
	}
	call, err := http.NewRequestWithContext(ctx, r.method, c.server+r.path, bytes.NewReader(r.body))
	if err != nil {
		return nil, err
	}
	call.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	call.Header.Set("Content-Type", cmp.Or(r.contentType, "application/json"))
	call.Header.Set("User-Agent", "nvshim")
	response, err := c.http.Do(call)
	if err != nil {
		return nil, err
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		defer response.Body.Close()
		refusal := StatusError{Code: response.StatusCode}
		_ = json.NewDecoder(response.Body).Decode(&refusal)
		return nil, refusal
	}
	return response.Body, nil
}

// answer lists what a call can return. struct{} discards the answer.
type answer interface {
	struct{} | Node | daemonSet | list[Node] | list[ConfigMap]
}

func call[A answer](ctx context.Context, c *Client, r request) (result A, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	body, err := c.open(ctx, r)
	if err != nil {
		return result, err
	}
	defer body.Close()
	err = json.NewDecoder(body).Decode(&result)
	return result, err
}
