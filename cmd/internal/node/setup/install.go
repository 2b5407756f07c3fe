package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nvshim/cmd/internal/config"
	"nvshim/cmd/internal/containerd"
	"nvshim/cmd/internal/dependents"
	"nvshim/cmd/internal/install"
	"nvshim/gpu"
	"nvshim/gpu/cdi"
	"nvshim/internal/problem"
	"nvshim/internal/program"
)

// install changes nothing until everything that it can foresee has been checked.
func (r Request) install(ctx context.Context, result *Result) error {
	daemon, live, err := r.healthyContainerd(ctx)
	if err != nil {
		return err
	}
	result.Socket, result.Config, result.Lacks = live.Socket, daemon.Config, !slices.Contains(live.Handlers, containerd.HandlerName)
	settings, err := r.settingsText()
	if err != nil {
		return err
	}
	changes, err := r.plan(ctx, daemon, live)
	if err != nil {
		return err
	}

	if err := cleanupUnit.remove(ctx); err != nil {
		return err
	}
	newPrograms, err := r.installPrograms(ctx, live, result)
	if err != nil {
		return err
	}
	newSettings, err := writeFile(config.Path, settings, 0o644)
	if err != nil {
		return err
	}
	if newSettings {
		result.note("wrote %s", config.Path)
	}
	// If the device plugin returns, it must wait for a config that suits the node as it is by then.
	if r.DRA {
		if err := os.RemoveAll(PluginConfigFolder); err != nil {
			return err
		}
	}

	// An allocation in CDI names works under any default handler, and any other only under ours. So the
	// plugin turns to CDI before our handler stops being the default, and leaves it only afterwards.
	if !r.Default && slices.Contains(live.OurHandlers, live.DefaultHandler) && len(changes.Changes) > 0 {
		if err := r.serveGPUs(ctx, newPrograms, result); err != nil || (!r.PluginUsesCDI && !r.DRA) {
			result.AwaitsPlugin = true
			return err
		}
		if err := checkNoneNeedsDefault(ctx, daemon); err != nil {
			return err
		}
	}
	if err := r.configure(ctx, daemon, live, changes, result); err != nil {
		return err
	}
	result.Lacks = false
	return r.serveGPUs(ctx, newPrograms, result)
}

// configure makes the changes to containerd's config, and restarts containerd if it has to.
func (r Request) configure(ctx context.Context, daemon containerd.Daemon, live containerd.Live, changes *install.ChangeSet, result *Result) error {
	isServing := r.checkLive(live) == nil
	switch {
	case isServing && len(changes.Changes) == 0:
		return nil
	case isServing && r.IsRepeat:
		result.note("somebody has replaced %s, so it gets the handler again", daemon.Config)
		return changes.Apply()
	}
	result.Notes = append(result.Notes, changes.Notes...)
	try := r.prepareTrial(ctx, live, result)
	return r.switchConfig(ctx, daemon, changes, func(live containerd.Live) error {
		if err := r.checkLive(live); err != nil {
			return err
		}
		return try(live)
	}, result)
}

// needsCDIFile reports whether the device plugin names the GPUs as CDI devices. A claim never needs
// that file, and the DRA driver's own pod names the RuntimeClass.
func (w Wanted) needsCDIFile() bool {
	return !w.Default && !w.DRA
}

// serveGPUs provides the CDI file if the node needs one, and checks the driver.
func (r Request) serveGPUs(ctx context.Context, newPrograms bool, result *Result) error {
	// Once the unit exists it stays until removal, because running pods may have their GPUs through it.
	usesCDI := r.needsCDIFile() || isOurs(cdiUnit.path())
	if usesCDI {
		if err := cdiUnit.enable(ctx, r.cdiUnitText(), newPrograms); err != nil {
			return err
		}
	}
	result.IsReadyForPlugin = true
	return r.checkDriver(ctx, usesCDI, result)
}

// healthyContainerd waits for a daemon that is just starting. One that does not serve is left alone,
// because there would be no telling whether a change had harmed it.
func (r Request) healthyContainerd(ctx context.Context) (containerd.Daemon, containerd.Live, error) {
	if _, err := containerd.Find("", r.ContainerdConfig); err != nil {
		return containerd.Daemon{}, containerd.Live{}, problem.Of(err).Remedyf("use the chart only on nodes that run containerd, and name its config in installer.containerdConfig if they run several")
	}
	ctx, cancel := context.WithTimeout(ctx, r.RestartTimeout)
	defer cancel()
	live, err := awaitLive(ctx, "", r.ContainerdConfig, anyHealthy)
	if err != nil {
		return containerd.Daemon{}, live, fmt.Errorf("containerd does not serve, so nothing was changed: %w", err)
	}
	daemon, err := containerd.Find("", r.ContainerdConfig)
	return daemon, live, err
}

func (r Request) settingsText() (string, error) {
	if isSomebodyElses(config.Path) {
		return "", problem.Causef("%s was not written by the chart, and may hold restrictions", config.Path).
			Remedyf("move its keys to the chart's value settings, and remove the file")
	}
	text, err := config.Complete(marker + r.Settings)
	if err != nil {
		return "", fmt.Errorf("cannot use the chart's value settings: %w", err)
	}
	return text, nil
}

// plan returns the changes to containerd's config. Its errors speak of the chart's values, and not of flags.
func (r Request) plan(ctx context.Context, daemon containerd.Daemon, live containerd.Live) (*install.ChangeSet, error) {
	survey, err := install.SurveyOf(ctx, daemon)
	if err != nil {
		return nil, err
	}
	shim := filepath.Join(r.binFolder(), containerd.ShimName)
	handler := survey.Next.Handlers()[containerd.HandlerName]
	switch {
	case program.Find(containerd.ShimName) != "" || (handler.IsOurs() && handler.Text("runtime_path") != shim):
		other := cmp.Or(program.Find(containerd.ShimName), handler.Text("runtime_path"), "a handler in "+daemon.Config)
		return nil, problem.Causef("this node has another installation of the runtime (%s)", other).
			Remedyf("drain the node and remove that one, or keep it and use the chart nvshim-device-plugin")
	case handler != nil && (!handler.IsOurs() || handler.NamesToolkit()) && !r.ReplaceToolkit:
		return nil, problem.Causef("containerd has a handler named %s already", containerd.HandlerName).
			Remedyf("see what would change with installer.dryRun=true, then set runtime.replaceToolkit=true")
	case r.Default && daemon.Host.Generator == containerd.GoTemplate && survey.Base.DefaultHandler() != containerd.HandlerName:
		return nil, problem.Causef("only %s itself can choose its default runtime", daemon.Host.Name).Remedyf("set runtime.default=false")
	}
	if r.DRA {
		if err := checkClaimsReachPods(live, survey.Next); err != nil {
			return nil, err
		}
	}
	if r.needsCDIFile() {
		if err := checkCDI(live); err != nil {
			return nil, err
		}
	}
	// The installer runs after each boot, so it may edit a config that the host writes at boot.
	changes, err := install.Install(ctx, install.Options{
		Containerd: &daemon, Shim: shim, Default: r.Default, RestoreDefault: !r.Default, ReplaceAll: r.ReplaceToolkit, EditGenerated: true,
	})
	if refusal, ok := errors.AsType[install.Refusal](err); ok {
		return nil, refusal.Remedyf("set these keys in %s by hand: %s", daemon.Config, strings.Join(refusal.Lines, " "))
	}
	return changes, err
}

func checkCDI(live containerd.Live) error {
	if !live.CDIEnabled {
		return problem.Causef("containerd has CDI turned off, so pods without a RuntimeClass would get no GPU").
			Remedyf("set enable_cdi in containerd 1.7 or later, or set runtime.default=true")
	}
	for _, file := range cdi.Installed() {
		if file.Path != install.CDIFile {
			return problem.Causef("%s describes %s already", file.Path, cdi.Kind).Remedyf("remove that file, and disable nvidia-cdi-refresh if that service wrote it")
		}
	}
	if isSomebodyElses(cdiUnit.path()) {
		return problem.Causef("%s was not written by the chart", cdiUnit.path()).Remedyf("remove it")
	}
	return nil
}

// checkNoneNeedsDefault fails if a pod would lose its GPUs at its container's next start under another default handler.
func checkNoneNeedsDefault(ctx context.Context, daemon containerd.Daemon) error {
	containers, err := dependents.OfHandlers(ctx, daemon)
	pods := podNames(slices.DeleteFunc(containers, func(c dependents.Container) bool { return c.NamesHandler }))
	if err != nil || len(pods) == 0 {
		return err
	}
	return problem.Causef("these pods have their GPUs from the default runtime: %s", Abridge(pods)).Remedyf("drain the node, or set runtime.default=true again")
}

func (r Request) checkLive(live containerd.Live) error {
	switch {
	case !slices.Contains(live.Handlers, containerd.HandlerName):
		return fmt.Errorf("it runs without the handler %s", containerd.HandlerName)
	case r.Default && live.DefaultHandler != containerd.HandlerName:
		return fmt.Errorf("its default handler is %s", live.DefaultHandler)
	default:
		return nil
	}
}

// checkDriver finds the GPUs as a container's start would.
func (r Request) checkDriver(ctx context.Context, writeCDI bool, result *Result) error {
	if !gpu.IsDriverLoaded() && !r.MayLoadDriver {
		result.NoDriver = "the kernel module nvidia is not loaded"
		return nil
	}
	settings, err := config.Load()
	if err != nil {
		return err
	}
	inventory, err := gpu.CurrentInventory(ctx, settings)
	if err != nil && !gpu.IsDriverLoaded() {
		result.NoDriver = err.Error()
		return nil
	}
	if err != nil || !writeCDI {
		return err
	}
	// The unit would write the file within seconds, but the first pod may come sooner.
	spec, err := cdi.Generate(inventory, settings, cdi.Options{})
	if err == nil {
		_, err = spec.Write(install.CDIFile)
	}
	return err
}
