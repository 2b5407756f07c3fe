//go:build integration

// Package monitoring tests the alert rules and the dashboard in contrib/monitoring.
package monitoring

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

const (
	root          = "../../"
	alertsFile    = root + "contrib/monitoring/alerts.yaml"
	testsFile     = root + "contrib/monitoring/alerts_test.yaml"
	dashboardFile = root + "contrib/monitoring/dashboard.json"
)

var promtoolPath = flag.String("promtool", "promtool", "the path of promtool")

type ruleFile struct {
	Groups []ruleGroup `json:"groups"`
}

type ruleGroup struct {
	Name  string `json:"name"`
	Rules []rule `json:"rules"`
}

type rule struct {
	Alert string `json:"alert"`
	Expr  string `json:"expr"`
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	output, err := exec.Command(*promtoolPath, args...).CombinedOutput()
	require.NoError(t, err, string(output))
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

// metricsIn returns the names of our metrics in a file that have the given text on both sides.
func metricsIn(t *testing.T, path, quote string) []string {
	t.Helper()
	var names []string
	for _, match := range regexp.MustCompile(quote+`(nvshim_\w+)`+quote).FindAllSubmatch(read(t, path), -1) {
		names = append(names, string(match[1]))
	}
	return names
}

// definedMetrics reads the source of the two programs that serve metrics.
func definedMetrics(t *testing.T) []string {
	t.Helper()
	var names []string
	for _, folder := range []string{"gpu/deviceplugin", "cmd/internal/node"} {
		files, err := filepath.Glob(root + folder + "/*.go")
		require.NoError(t, err)
		for _, file := range files {
			if !strings.HasSuffix(file, "_test.go") {
				names = append(names, metricsIn(t, file, `"`)...)
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

func TestTheAlertsPassTheirUnitTests(t *testing.T) {
	promtool(t, "check", "rules", "--lint-fatal", alertsFile)
	promtool(t, "test", "rules", testsFile)
}

func TestEachAlertIsTestedBothFiringAndQuiet(t *testing.T) {
	var rules ruleFile
	require.NoError(t, yaml.Unmarshal(read(t, alertsFile), &rules))
	var file struct {
		Tests []struct {
			Checks []struct {
				Alertname string
				Expected  []struct{} `json:"exp_alerts"`
			} `json:"alert_rule_test"`
		}
	}
	require.NoError(t, yaml.Unmarshal(read(t, testsFile), &file))
	fires, quiet := map[string]bool{}, map[string]bool{}
	for _, test := range file.Tests {
		for _, check := range test.Checks {
			if len(check.Expected) > 0 {
				fires[check.Alertname] = true
			} else {
				quiet[check.Alertname] = true
			}
		}
	}
	require.NotEmpty(t, rules.Groups)
	for _, group := range rules.Groups {
		for _, r := range group.Rules {
			require.True(t, fires[r.Alert], "no test makes %s fire", r.Alert)
			require.True(t, quiet[r.Alert], "no test keeps %s quiet", r.Alert)
		}
	}
}

func TestEachPanelHasValidQueriesForTheChosenDataSource(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Datasource  struct{ UID string }
			Targets     []struct{ Expr string }
		}
	}
	require.NoError(t, json.Unmarshal(read(t, dashboardFile), &dashboard))
	// promtool parses queries only as parts of rules.
	queries := ruleGroup{Name: "dashboard"}
	for _, panel := range dashboard.Panels {
		if panel.Type == "row" {
			continue
		}
		require.Equal(t, "${datasource}", panel.Datasource.UID, panel.Title)
		require.NotEmpty(t, panel.Targets, panel.Title)
		for _, target := range panel.Targets {
			require.Contains(t, target.Expr, `node=~"$node"`, panel.Title)
			queries.Rules = append(queries.Rules, rule{Alert: regexp.MustCompile(`\W`).ReplaceAllString(panel.Title, "_"), Expr: target.Expr})
		}
	}
	require.NotEmpty(t, queries.Rules)
	content, err := yaml.Marshal(ruleFile{Groups: []ruleGroup{queries}})
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "queries.yaml")
	require.NoError(t, os.WriteFile(path, content, 0o644))
	promtool(t, "check", "rules", "--lint=none", path)
}

func TestAlertsAndPanelsNameOnlyMetricsThatExist(t *testing.T) {
	for _, file := range []string{alertsFile, dashboardFile} {
		used := metricsIn(t, file, "")
		require.NotEmpty(t, used, file)
		require.Subset(t, definedMetrics(t), used, file)
	}
}

func TestTheManualListsEveryMetric(t *testing.T) {
	listed := metricsIn(t, root+"docs/monitor.md", "`")
	require.ElementsMatch(t, definedMetrics(t), slices.Compact(slices.Sorted(slices.Values(listed))))
}
