package elf

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"nvshim/gpu/internal/fixture"
)

func library(t *testing.T, soname string) []byte {
	t.Helper()
	path := t.TempDir() + "/lib.so"
	fixture.Library(t, path, soname)
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

func TestSonameIsWhatTheLinkerWrote(t *testing.T) {
	for _, soname := range []string{"libcuda.so.1", ""} {
		found, err := Soname(bytes.NewReader(library(t, soname)))
		require.NoError(t, err)
		require.Equal(t, soname, found)
	}
}

func TestOtherFilesAreNotNative(t *testing.T) {
	content := library(t, "liba.so.1")
	patched := func(offset int, value byte) []byte {
		patched := bytes.Clone(content)
		patched[offset] = value
		return patched
	}
	for _, c := range []struct {
		name string
		file []byte
	}{
		{"an empty file", nil},
		{"a linker script", []byte("GROUP ( libc.so.6 )")},
		{"a 32-bit library", patched(4, 1)},
		{"a library for another machine", patched(18, 21)},
		{"a file whose headers are out of range", patched(39, 0xff)},
		{"a truncated library", content[:1024]},
	} {
		t.Run(c.name+" is refused", func(t *testing.T) {
			_, err := Soname(bytes.NewReader(c.file))
			require.ErrorIs(t, err, ErrNotNative)
		})
	}
}

func TestNoDamagedByteCausesAPanic(t *testing.T) {
	content := library(t, "liba.so.1")
	for i := range content {
		content[i] ^= 0xff
		require.NotPanics(t, func() { _, _ = Soname(bytes.NewReader(content)) })
		content[i] ^= 0xff
	}
}
