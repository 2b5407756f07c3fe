package install

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"nvshim/cmd/internal/containerd"
	"nvshim/internal/problem"
)

// Refusal is an error that comes with lines for the operator to add. Its remedy says where.
type Refusal struct {
	problem.Problem
	Lines []string
}

// register adds the changes that give containerd our handler.
func (s *ChangeSet) register(ctx context.Context, options Options) error {
	daemon := *options.Containerd
	if daemon.Host.IsConfined() {
		return problem.Causef("%s is strictly confined, so its containerd cannot run this host's programs", daemon.Host.Name).
			Remedyf("install it from a channel without -strict")
	}
	t, err := newTarget(ctx, daemon, options.EditGenerated)
	if err != nil {
		return err
	}
	survey, err := t.survey(ctx, s.state)
	if err != nil {
		return err
	}
	names, err := namesToDefine(survey, options)
	if err != nil {
		return err
	}

	after := survey.Next
	if !isDone(survey, names, options) {
		after, err = s.edit(ctx, t, survey, additions(t, survey, names, options))
		if err != nil {
			return err
		}
	}
	if len(s.Changes) > 0 || daemon.NeedsRestart() {
		s.restart(daemon.Unit())
	}
	s.noteConsequences(t, survey.Next, after)
	return nil
}

// isSettled reports whether a handler is ours, with nothing of NVIDIA's merged into it.
func isSettled(handler containerd.Handler) bool {
	return handler.IsOurs() && !handler.NamesToolkit()
}

// namesToDefine returns the names of the handlers that are to be ours.
func namesToDefine(survey Survey, options Options) ([]string, error) {
	all := survey.Next.Handlers()
	present := all[handlerName]
	if present != nil && !isSettled(present) && !options.Replace && !options.ReplaceAll {
		return nil, problem.Causef("containerd has a handler named %s already (%s %s)", handlerName, present.Text("runtime_type"), present.Text(containerd.BinaryName)).
			Remedyf("pass --replace to replace it")
	}
	names := survey.ourHandlers()
	for name, handler := range all {
		if options.ReplaceAll && (handler.RunsToolkit() || handler.NamesToolkit()) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names, nil
}

func isDone(survey Survey, names []string, options Options) bool {
	all := survey.Next.Handlers()
	isUnsettled := func(name string) bool { return !isSettled(all[name]) }
	hasDefault := survey.Next.DefaultHandler() == wantedDefault(survey, options)
	return !slices.ContainsFunc(names, isUnsettled) && hasDefault && survey.SameForKubelet() == nil
}

// wantedDefault returns the name of the handler that is to be the default.
func wantedDefault(survey Survey, options Options) string {
	switch {
	case options.Default:
		return handlerName
	case options.RestoreDefault:
		return survey.Base.DefaultHandler()
	default:
		return survey.Next.DefaultHandler()
	}
}

// additions returns the additions that may work, the best first. Each is meant for the files without
// our earlier edits, and so repeats what those edits did.
func additions(t target, survey Survey, names []string, options Options) []addition {
	d := design{base: survey.Base, version: t.version, shim: options.Shim, containerdProgram: t.daemon.Program, defaultHandler: wantedDefault(survey, options)}
	wanted := handlers{}
	for _, name := range names {
		wanted[name] = survey.Next.Handlers()[name]
		if !isSettled(wanted[name]) {
			wanted[name] = d.newHandler(name)
		}
	}
	var all []addition
	for _, form := range d.forms(wanted) {
		for _, plugin := range t.pluginNames(survey.originals) {
			a := addition{plugin: plugin, handlers: form}
			if d.defaultHandler != survey.Base.DefaultHandler() {
				a.newDefault = d.defaultHandler
			}
			all = append(all, a)
			if !t.version.AtLeast(2) && form["runc"] == nil {
				a.builtInRunc = survey.Base.Handlers()["runc"]
				all = append(all, a)
			}
		}
	}
	return all
}

// edit tries each addition in each file, and keeps the first that passes the check. It returns the
// resulting config.
func (s *ChangeSet) edit(ctx context.Context, t target, survey Survey, all []addition) (containerd.Effective, error) {
	candidates := t.candidateFiles()
	var firstErr error
	for _, a := range all {
		for _, path := range candidates {
			files := t.edited(survey.originals, path, a)
			after, err := t.effective(ctx, files)
			if err == nil {
				err = a.check(t.version, survey.Base, after)
			}
			if err != nil {
				firstErr = cmp.Or(firstErr, err)
				continue
			}
			for _, file := range candidates {
				if s.change(file, survey.current[file], files[file]) && files[file] != nil {
					s.state.add(editedFile{Path: file, Config: t.daemon.Config, Original: survey.originals[file], Installed: *files[file]})
				}
			}
			return after, nil
		}
	}
	return nil, refuse(ctx, t, survey, all, firstErr)
}

// refuse explains why no addition worked, and what the operator can do instead. reason is nil if
// there was no file to try.
func refuse(ctx context.Context, t target, survey Survey, all []addition, reason error) error {
	host, config := t.daemon.Host, t.daemon.Config
	if _, ok := errors.AsType[containerd.NotTOML](reason); ok {
		// The file itself is valid, so its error would mislead.
		reason = errors.New("a table that the handler needs is defined already, in a way that TOML does not let further lines extend")
	}
	cause := problem.Causef("found no safe way to add the handler to %s (%w), and changed nothing", config, reason)
	lines := linesToMerge(ctx, t, survey, all)
	names := slices.Sorted(maps.Keys(all[0].handlers))
	nvidias := slices.IndexFunc(names, func(name string) bool { return survey.Base.Handlers()[name].NamesToolkit() })
	switch {
	case host.Generator == containerd.Remote:
		cause = problem.Causef("%s generates %s, and would erase the handler", cmp.Or(host.Name, "this host"), config)
		return Refusal{cause.Remedyf("add the lines above to %s, or pass --edit-generated to edit the file anyway", host.Source), lines}
	case host.Generator == containerd.GoTemplate && nvidias >= 0:
		return problem.Causef("%s has a handler named %s already, which %s adds when it finds NVIDIA's runtime", config, names[nvidias], host.Name).
			Remedyf("remove NVIDIA's toolkit or the template's entry, restart %s, and run this again", host.Name)
	case host.Generator == containerd.GoTemplate && all[0].newDefault != "":
		return cause.Remedyf("leave out --default, and select the runtime by RuntimeClass")
	default:
		candidates := t.candidateFiles()
		existing := slices.IndexFunc(candidates, func(path string) bool { return survey.current[path] != nil })
		return Refusal{cause.Remedyf("set the keys above in %s by hand", candidates[max(existing, 0)]), lines}
	}
}

// linesToMerge returns the lines of the first addition that would pass the check if its keys were
// set in the main file, or else those of the best addition.
func linesToMerge(ctx context.Context, t target, survey Survey, all []addition) []string {
	main, dropIns, _ := t.generate(survey.originals)
	works := slices.IndexFunc(all, func(a addition) bool {
		merged, err := containerd.Merge(main, strings.Join(a.lines(), "\n"))
		if err != nil {
			return false
		}
		after, err := t.daemon.With(ctx, merged, dropIns)
		return err == nil && a.check(t.version, survey.Base, after) == nil
	})
	return all[max(works, 0)].lines()
}

// noteConsequences tells the operator what the config now means, where that may surprise.
func (s *ChangeSet) noteConsequences(t target, before, after containerd.Effective) {
	if t.editsGenerated {
		s.note("The handler is lost when the host generates %s again.", t.daemon.Config)
	}
	if after.CRIDisabled() {
		s.note("%s disables the CRI plugin, so kubelet cannot use this containerd. ctr works without a handler.", t.daemon.Config)
	}
	for _, way := range after.WaysToToolkit() {
		s.note("The pod policy is not complete, because %s. To end that, %s.", way.Cause, way.Remedy)
	}
	if len(s.Changes) == 0 {
		return
	}
	handler, oldDefault := after.Handlers()[handlerName], before.Handlers()[before.DefaultHandler()]
	switch {
	case handler.HasRuncType():
		s.note("The handler runs our shim under containerd's own runtime type, so that containerd treats it as it does runc.")
	case handler.HasOptions():
		s.note("The handler has runtime options, so containerd cannot start pods with a user namespace on it.")
	}
	if after.DefaultHandler() != before.DefaultHandler() && !oldDefault.HasRuncType() {
		s.note("Pods without a RuntimeClass no longer run under %s, and lose any isolation that it gave them.", oldDefault.Text("runtime_type"))
	}
	if socket := t.daemon.Host.PodResourcesSocket(); socket != "" {
		s.note("Give the device plugin --pod-resources-socket=%s, or its chart kubeletRoot=%s.", socket, t.daemon.Host.KubeletRoot)
	}
	if t.daemon.Host.Caveat != "" {
		s.note("%s", t.daemon.Host.Caveat)
	}
}
