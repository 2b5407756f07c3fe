// Package runcargs reads the command line of runc, and of the runtimes that
// imitate it, far enough to find the bundle of a new container or the resources of an update.
//
// A runtime may have flags that this package does not know. Such a flag may or may not take the
// next argument as its value, so Parse follows both readings. It succeeds if those that make
// a complete command all name the same input.
package runcargs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"nvshim/internal/problem"
)

// Call is one command line.
type Call struct {
	Log, LogFormat string
	// Verb and ID are empty unless Bundle or Resources is set.
	Verb, ID string
	// Bundle is empty unless the command makes a container.
	Bundle string
	// Resources is the file that an update reads, or "-" for stdin.
	Resources string
	// resourcesAt is the index of the argument that ends in Resources.
	resourcesAt int
}

// WithResourcesOnStdin returns the arguments that c was parsed from, changed so that the update
// reads stdin.
func (c Call) WithResourcesOnStdin(args []string) []string {
	args = slices.Clone(args)
	args[c.resourcesAt] = strings.TrimSuffix(args[c.resourcesAt], c.Resources) + "-"
	return args
}

// Parse reads a command line. Commands that neither make a container nor read resources are left
// for the real runtime to check. Log and LogFormat are set even if there is an error.
func Parse(args []string) (Call, error) {
	p := parser{args: args, forks: map[reading]bool{}}
	p.follow(reading{})
	switch {
	case p.refusal.err != nil:
		return p.refusal.logOnly(), p.refusal.err
	case len(p.complete) == 0:
		// If the runtime accepted an incomplete command after all, it would skip the edits.
		end := cmp.Or(p.incomplete, p.unrelated)
		return end.logOnly(), end.err
	}
	first := p.complete[0]
	for _, other := range p.complete[1:] {
		if other.Verb != first.Verb || other.Bundle != first.Bundle || other.resourcesAt != first.resourcesAt {
			return first.logOnly(), problem.Causef("cannot tell whether the unknown flag %.80q takes a value", p.firstUnknown).
				Remedyf("write each unknown flag as --name=value or --name=true")
		}
	}
	return first.Call, nil
}

// reading is one interpretation of the arguments before the index next.
type reading struct {
	Call
	next int
	ids  int
	err  error
}

func (r reading) logOnly() Call {
	return Call{Log: r.Log, LogFormat: r.LogFormat}
}

// parser sorts the readings of a command line by how they end.
type parser struct {
	args []string
	// forks are the readings that have been followed from an unknown flag. Many lead to the same
	// one, and following each again would take exponential time.
	forks        map[reading]bool
	firstUnknown string

	complete []reading
	// Of the other endings, only one of each kind is kept.
	incomplete, unrelated, refusal reading
}

// follow reads the remaining arguments. runc takes flags after the id too.
func (p *parser) follow(r reading) {
	for r.next < len(p.args) {
		arg := p.args[r.next]
		r.next++
		isFlag := len(arg) > 1 && arg[0] == '-'
		if arg == "--" {
			if r.next == len(p.args) {
				break
			}
			arg, isFlag = p.args[r.next], false
			r.next++
		}
		switch {
		case isFlag:
			if !p.readFlag(&r, arg) {
				return
			}
		case r.Verb != "":
			r.ID, r.ids = arg, r.ids+1
		case makesContainer(arg) || arg == "update":
			r.Verb = arg
		default:
			p.unrelated = r
			return
		}
	}
	p.finish(r)
}

// readFlag returns false if the reading ends with this flag.
func (p *parser) readFlag(r *reading, arg string) bool {
	flags := flagsOf(r.Verb)
	name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
	switch {
	case !joined && listed(flags.informative, name):
		p.unrelated = *r
		return false
	case listed(flags.switches, name):
	case listed(flags.valued, name):
		if !joined && r.next == len(p.args) {
			r.err = fmt.Errorf("the flag %s needs a value", arg)
			p.finish(*r)
			return false
		}
		if !joined {
			value = p.args[r.next]
			r.next++
		}
		r.set(name, value)
	case flags.mayNameInput(arg, name):
		r.err = problem.Causef("the flag %.80q may name a file that would not be checked", arg).Remedyf("%s", flags.remedy)
		p.refusal = *r
		return false
	case !joined && r.next < len(p.args):
		p.firstUnknown = cmp.Or(p.firstUnknown, arg)
		withValue := *r
		withValue.next++
		if !p.forks[withValue] {
			p.forks[withValue] = true
			p.follow(withValue)
		}
	}
	return true
}

func (r *reading) set(flag, value string) {
	switch flag {
	case "log":
		r.Log = value
	case "log-format":
		r.LogFormat = value
	case "b", "bundle":
		r.Bundle = value
	case "r", "resources":
		r.Resources, r.resourcesAt = value, r.next-1
	}
}

func (p *parser) finish(r reading) {
	if makesContainer(r.Verb) {
		r.Bundle = cmp.Or(r.Bundle, ".")
	}
	if r.err == nil && r.ids != 1 {
		r.err = fmt.Errorf("%s takes one container id, and got %d", r.Verb, r.ids)
	}
	switch {
	case r.Bundle == "" && r.Resources == "":
		r.err = nil
		p.unrelated = r
	case r.err != nil:
		p.incomplete = r
	default:
		p.complete = append(p.complete, r)
	}
}
