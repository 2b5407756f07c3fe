package pluginconfig

import (
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"nvshim/gpu/deviceplugin"
)

// watched is a config file laid out as kubelet mounts a ConfigMap, under a fake clock.
type watched struct {
	*require.Assertions
	updates <-chan deviceplugin.Update
	hangups chan os.Signal
}

const watchedFile = "config.yaml"

func watching(t *testing.T, content string, env map[string]string, args []string, test func(watched)) {
	t.Chdir(t.TempDir())
	synctest.Test(t, func(t *testing.T) {
		w := watched{Assertions: require.New(t), hangups: make(chan os.Signal)}
		w.swapConfigMap("first", content)
		w.NoError(os.Symlink("..data/"+watchedFile, watchedFile))
		set := pflag.NewFlagSet("", pflag.ContinueOnError)
		flags := Define(set)
		w.NoError(set.Parse(append(args, "--config-file", watchedFile)))
		_, err := flags.Config(func(variable string) string { return env[variable] })
		w.NoError(err)
		w.updates = flags.Watch(t.Context(), w.hangups)
		// The test acts between two readings.
		time.Sleep(pollInterval / 2)
		test(w)
	})
}

func (w watched) write(path, content string) {
	w.NoError(os.WriteFile(path, []byte(content), 0o600))
}

func (w watched) swapConfigMap(folder, content string) {
	w.NoError(os.Mkdir(folder, 0o700))
	w.write(folder+"/"+watchedFile, content)
	w.NoError(os.Symlink(folder, "..new"))
	w.NoError(os.Rename("..new", "..data"))
}

// collect returns the updates of the next ten readings.
func (w watched) collect() []deviceplugin.Update {
	var all []deviceplugin.Update
	for end := time.After(10 * pollInterval); ; {
		select {
		case update := <-w.updates:
			all = append(all, update)
		case <-end:
			return all
		}
	}
}

func (w watched) only() deviceplugin.Update {
	all := w.collect()
	w.Len(all, 1)
	return all[0]
}

func TestAChangeIsLoadedOnce(t *testing.T) {
	const content = "exclude: [1]"
	for _, c := range []struct {
		name   string
		change func(watched)
	}{
		{"written in place", func(w watched) { w.write(watchedFile, content) }},
		{"swapped by kubelet", func(w watched) { w.swapConfigMap("second", content) }},
		{"renamed over the file", func(w watched) {
			w.write("new", content)
			w.NoError(os.Rename("new", watchedFile))
		}},
		{"written in two steps", func(w watched) {
			w.write(watchedFile, "version: v1")
			time.Sleep(pollInterval)
			w.write(watchedFile, content)
		}},
		{"announced by SIGHUP", func(w watched) {
			w.write(watchedFile, content)
			w.hangups <- syscall.SIGHUP
			synctest.Wait()
			// Only the signal can have loaded the content, which no later reading sees.
			w.NoError(os.Remove(watchedFile))
			w.Equal([]string{"1"}, (<-w.updates).Config.Exclude)
			w.ErrorIs(w.only().Err, os.ErrNotExist)
			w.write(watchedFile, content)
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			watching(t, "exclude: [0]", nil, nil, func(w watched) {
				w.Empty(w.collect())
				c.change(w)
				w.Equal([]string{"1"}, w.only().Config.Exclude)
			})
		})
	}
}

func TestABadFileIsReportedOnceUntilItIsRestored(t *testing.T) {
	for _, c := range []struct {
		name    string
		spoil   func(watched)
		message string
	}{
		{"a typo", func(w watched) { w.write(watchedFile, "exclud: [0]") }, "config.yaml, line 1, exclud: unknown key"},
		{"half a line", func(w watched) { w.write(watchedFile, "exclude: [0") }, "not valid YAML"},
		{"a truncated file", func(w watched) { w.write(watchedFile, "") }, "config.yaml is empty"},
		{"a missing file", func(w watched) { w.NoError(os.RemoveAll("first")) }, "no such file"},
		{"a FIFO", func(w watched) {
			w.NoError(os.Remove(watchedFile))
			w.NoError(syscall.Mkfifo(watchedFile, 0o600))
		}, "not a regular file"},
	} {
		t.Run(c.name, func(t *testing.T) {
			watching(t, "exclude: [0]", nil, nil, func(w watched) {
				c.spoil(w)
				w.ErrorContains(w.only().Err, c.message)
				w.hangups <- syscall.SIGHUP
				w.ErrorContains(w.only().Err, c.message)
				w.NoError(os.Remove(watchedFile))
				w.write(watchedFile, "exclude: [0]")
				w.Equal([]string{"0"}, w.only().Config.Exclude)
			})
		})
	}
}

func TestValidLinesAreNotLoadedWhileTheirWriterHasMore(t *testing.T) {
	watching(t, "exclude: [0]", nil, nil, func(w watched) {
		file, err := os.Create(watchedFile)
		w.NoError(err)
		_, err = file.WriteString("version: v1\n")
		w.NoError(err)
		w.ErrorContains(w.only().Err, "still open for writing")
		_, err = file.WriteString("exclude: [1]\n")
		w.NoError(err)
		w.NoError(file.Close())
		w.Equal([]string{"1"}, w.only().Config.Exclude)
	})
}

func TestAReloadKeepsFlagsAndVariablesButNothingOfTheOldFile(t *testing.T) {
	env, args := map[string]string{"DEVICE_LIST_STRATEGY": "cdi-cri,envvar"}, []string{"--mig-strategy=single", "--exclude-devices=7"}
	const content = "exclude: [3]\nflags: {migStrategy: mixed, plugin: {deviceListStrategy: volume-mounts}}"
	fresh, err := configure(t, content, env, args...)
	require.NoError(t, err)
	watching(t, nvidiasFile, env, args, func(w watched) {
		w.write(watchedFile, content)
		config := w.only().Config
		w.Equal(fresh, config)
		w.Equal(deviceplugin.MIGSingle, config.MIGStrategy)
		w.Equal([]string{"cdi-cri", "envvar"}, config.ListStrategies)
		w.Equal([]string{"7", "3"}, config.Exclude)
	})
}
