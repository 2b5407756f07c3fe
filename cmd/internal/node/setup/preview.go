package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/program"
)

// preview has the command `nvshim install` say what it would do, so that the two cannot differ.
func (r Request) preview(ctx context.Context, result *Result) error {
	settings, err := r.settingsText()
	if err != nil {
		return err
	}
	// Judging the pods can take a probe, whose files nothing else would ever delete.
	for _, folder := range []string{stateFolder, runFolder} {
		if _, err := os.Stat(folder); errors.Is(err, fs.ErrNotExist) && program.Find(containerd.ShimName) == "" {
			defer os.RemoveAll(folder)
		}
	}
	cmd := exec.CommandContext(ctx, filepath.Join(program.OwnFolder(), nvshimName), "install", "--dry-run", "--edit-generated", "--replace-all",
		"--settings=/dev/stdin", fmt.Sprint("--default=", r.Default), "--config="+r.ContainerdConfig)
	cmd.Stdin = strings.NewReader(settings)
	output, err := cmd.CombinedOutput()
	text := strings.ReplaceAll(strings.TrimSpace(string(output)), program.OwnFolder(), r.binFolder())
	if err != nil {
		return errors.New(cmp.Or(text, err.Error()))
	}
	result.Notes = strings.Split(text, "\n")
	return nil
}
